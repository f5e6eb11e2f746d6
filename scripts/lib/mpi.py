"""Open MPI's settings for a job on one machine that starts quickly: no probing for fabrics, no ssh, only loopback."""

LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_osc": "^ucx",
    "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
    "OMPI_MCA_plm_rsh_agent": "/bin/false",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",  # Open MPI 5 refuses its own form of this on a host with other interfaces
}
