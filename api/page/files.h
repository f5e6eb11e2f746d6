/* The status page's files. make writes them into a source file, each as a string. */
#pragma once

extern const unsigned char page_html[], page_css[], page_js[];
