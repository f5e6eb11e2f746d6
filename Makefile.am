# Results must not depend on what the compiler chooses to fuse: the kernels say where a multiply-add is meant.
AM_CPPFLAGS = -D_GNU_SOURCE -DPKGLIBDIR='"$(pkglibdir)"' -I$(srcdir) $(MPI_CFLAGS) $(DEPS_CFLAGS)
COMMON_CFLAGS = -std=c17 -pthread -ffp-contract=off -fno-math-errno $(WARNINGS) $(EXTRA_FLAGS)
AM_CFLAGS = $(COMMON_CFLAGS) $(FUZZER_COVERAGE)
WARNINGS = -Wall -Wextra -Wconversion -Wno-sign-conversion -Wshadow -Wformat=2 -Wmissing-prototypes \
	-Wstrict-prototypes -Wno-missing-field-initializers
LDADD = $(noinst_LIBRARIES) $(MPI_LIBS) $(DEPS_LIBS) -ldl -lm

bin_PROGRAMS = tinkerd
tinkerd_SOURCES = launcher/main.c

# Everything but main, so that the unit tests can link it too.
noinst_LIBRARIES = libtinkerd.a libportable.a
libtinkerd_a_SOURCES = \
	api/accounts.c api/accounts.h api/connections.c api/connections.h api/quota.c api/quota.h \
	api/http.c api/http.h api/http_request.c api/http_request.h api/listener.c api/listener.h api/receive.c \
	api/refusals.c api/refusals.h api/request_context.c api/request_context.h \
	api/receive.h api/signed_url.c api/signed_url.h \
	api/codec/errors.c api/codec/errors.h \
	api/codec/optimizers.c api/codec/optimizers.h \
	api/codec/catalog_json.c api/codec/catalog_json.h api/codec/fields.c api/codec/fields.h api/codec/metrics.c \
	api/codec/metrics.h api/codec/result_writer.c api/codec/result_writer.h api/codec/results.h \
	api/codec/results_json.c api/codec/results_protobuf.c api/codec/sampling.c \
	api/codec/sampling.h api/codec/status_json.c api/codec/status_json.h api/codec/training.c api/codec/training.h \
	api/codec/training_json.c api/codec/chunks.c api/codec/chunks.h \
	api/chat/anthropic.c api/chat/anthropic_reply.c api/chat/anthropic_reply.h api/chat/choice.c api/chat/choice.h \
	api/chat/content_reader.c api/chat/content_reader.h \
	api/chat/image_parts.c api/chat/image_parts.h api/chat/prompt_images.c api/chat/prompt_images.h \
	api/chat/models.c api/chat/models.h api/chat/openai.c api/chat/openai_reply.c api/chat/openai_reply.h \
	api/chat/parsing.c api/chat/parsing.h api/chat/prompts.c api/chat/prompts.h api/chat/reply.c api/chat/reply.h \
	api/chat/request.h api/chat/shape.c api/chat/shape.h api/routes/chat.c api/routes/models.c \
	api/page/files.h \
	api/routes/admin.c api/routes/checkpoints.c api/routes/downloads.c api/routes/futures.c api/routes/listings.c \
	api/routes/routes.c api/routes/routes.h api/routes/sampling.c api/routes/server.c api/routes/sessions.c \
	api/routes/status.c api/routes/training.c api/routes/uploads.c \
	base/age.c base/age.h base/buffer.c base/buffer.h base/clock.c base/clock.h base/codec.c base/codec.h base/error.c \
	base/error.h base/file.c base/file.h base/json.c base/json.h base/log.c base/log.h base/memory.c base/memory.h \
	base/json_file.c base/json_file.h \
	base/base64.c base/base64.h \
	base/process.c base/process.h base/progress.c base/progress.h \
	base/random.h base/secret.c base/secret.h base/stream.c base/stream.h base/table.c \
	base/table.h base/tar.c base/tar.h base/text.c base/text.h base/thread.c base/thread.h base/thread_pool.c \
	base/thread_pool.h \
	collectives/attachment.c \
	collectives/collective.c collectives/collective.h collectives/internal.h collectives/message.c \
	collectives/message.h collectives/tensors.c collectives/tensors.h collectives/transport.h collectives/world.c \
	collectives/world.h \
	engine/command.c engine/command.h engine/request.c engine/request.h engine/stalls.c engine/stalls.h \
	engine/watchdog.c engine/watchdog.h \
	engine/head/engine.c engine/head/engine.h engine/head/futures.c engine/head/futures.h engine/head/housekeeping.c \
	engine/head/housekeeping.h engine/head/sessions.c engine/head/sessions.h engine/head/state.h engine/head/tasks.c \
	engine/head/tasks.h engine/head/tenants.c engine/head/tenants.h engine/head/result_budget.c \
	engine/head/result_budget.h engine/head/runs/retention.c engine/head/runs/retention.h \
	engine/head/runs/request_memory.c engine/head/runs/request_memory.h \
	engine/head/files/copies.c engine/head/files/copies.h engine/head/files/downloads.c engine/head/files/downloads.h \
	engine/head/files/transfer.c engine/head/files/transfer.h engine/head/files/uploads.c engine/head/files/uploads.h \
	engine/head/groups/admission.c engine/head/groups/admission.h engine/head/groups/group.c \
	engine/head/groups/group.h engine/head/groups/scaling.c engine/head/groups/scaling.h engine/head/groups/workers.c \
	engine/head/groups/workers.h \
	engine/head/groups/dispatcher.c engine/head/groups/dispatcher.h engine/head/isolation.c engine/head/isolation.h \
	engine/head/monitoring/activity.c engine/head/monitoring/activity.h engine/head/monitoring/meters.c \
	engine/head/monitoring/meters.h \
	engine/head/monitoring/failures.c engine/head/monitoring/failures.h \
	engine/head/runs/entries.c engine/head/runs/entries.h engine/head/runs/execute.c engine/head/runs/execute.h \
	engine/head/runs/lifecycle.c engine/head/runs/lifecycle.h engine/head/runs/run.c engine/head/runs/run.h \
	engine/head/runs/snapshots.c engine/head/runs/snapshots.h engine/head/runs/submit.c \
	engine/head/runs/train_scheduler.c engine/head/runs/train_scheduler.h engine/head/runs/training.c \
	engine/head/runs/training.h \
	engine/head/runs/train_queue.c engine/head/runs/train_queue.h \
	engine/head/sampling/cancellation.c engine/head/sampling/cancellation.h \
	engine/head/sampling/decode_scheduler.c engine/head/sampling/decode_scheduler.h engine/head/sampling/ephemeral.c \
	engine/head/sampling/ephemeral.h engine/head/sampling/eviction.c engine/head/sampling/eviction.h \
	engine/head/sampling/partial_result.c engine/head/sampling/partial_result.h \
	engine/head/sampling/sample_queue.c engine/head/sampling/sample_queue.h \
	engine/head/sampling/requests.c engine/head/sampling/requests.h engine/head/sampling/samplers.c \
	engine/head/sampling/samplers.h engine/head/sampling/turns.c engine/head/sampling/turns.h \
	engine/head/sampling/shared_samplers.c engine/head/sampling/shared_samplers.h engine/head/sampling/streams.h \
	engine/head/sampling/stream_state.c engine/head/sampling/stream_state.h \
	engine/head/sampling/delivery.c engine/head/sampling/delivery.h \
	engine/head/sequences/digests.c engine/head/sequences/digests.h engine/head/sequences/provenance.c \
	engine/head/sequences/provenance.h engine/head/sequences/recorder.c engine/head/sequences/recorder.h \
	engine/store/sequence_store.c engine/store/sequence_store.h \
	engine/resources/budget.c engine/resources/budget.h engine/resources/bundle.c engine/resources/bundle.h \
	engine/resources/manager.c engine/resources/manager.h \
	engine/store/models.c engine/store/models.h \
	engine/store/adapter_file.c engine/store/adapter_file.h engine/store/catalog.c engine/store/catalog.h \
	engine/store/blobs.c engine/store/blobs.h \
	engine/store/check.c engine/store/check.h engine/store/examination.c engine/store/examination.h \
	engine/store/files.c engine/store/files.h engine/store/history.c engine/store/history.h engine/store/labels.c \
	engine/store/labels.h engine/store/recovery.c engine/store/recovery.h engine/store/reserve.c engine/store/reserve.h \
	engine/store/catalog_search.c engine/store/unstored.c engine/store/unstored.h \
	engine/store/crash_counters.c engine/store/crash_counters.h engine/store/database.c engine/store/database.h \
	engine/store/internal.h engine/store/journal.c engine/store/journal.h engine/store/keys.c engine/store/keys.h \
	engine/store/records.c engine/store/records.h engine/store/schema.c engine/store/store.c engine/store/store.h \
	engine/worker/adapter_table.c engine/worker/adapter_table.h engine/worker/transfer.c engine/worker/transfer.h \
	engine/worker/peers.c engine/worker/peers.h \
	engine/worker/worker.c engine/worker/worker.h \
	engine/worker/mailbox.c engine/worker/mailbox.h \
	kernels/batch.h kernels/device.h kernels/dtype.h kernels/loss_gradient.h kernels/random_matrix.h kernels/tensor.h \
	kernels/penalties.h \
	kernels/format.h kernels/matrix_source.h kernels/region.h \
	kernels/cpu/cpu.c kernels/cpu/cpu.h kernels/cpu/state.h kernels/cpu/weights.c kernels/cpu/weights.h \
	kernels/cuda/planning.c $(PLANNING_INCLUDES) \
	kernels/latent_backward.c kernels/latent_backward.h kernels/latent_tiles.h kernels/ops/latent.h \
	kernels/ops/activation.h \
	kernels/ops/attention.h kernels/ops/linear.h kernels/ops/logits.h kernels/ops/recurrence.h kernels/ops/rows.h kernels/ops/selection.h \
	kernels/ops/dimuon.h \
	kernels/ops/vision.h \
	kernels/ops/indexer.h \
	kernels/ops/ngrams.h kernels/ops/streams.h \
	launcher/devices.c launcher/devices.h launcher/plan.c launcher/print.c launcher/print.h launcher/slurm.c \
	launcher/slurm.h launcher/status_files.c launcher/status_files.h launcher/subcommands.h \
	launcher/group_model.c launcher/group_model.h \
	launcher/client.c launcher/client.h launcher/admin/control.c launcher/admin/key.c \
	launcher/chat/attachment.c launcher/chat/attachment.h \
	launcher/chat/chat.c launcher/chat/display.c launcher/chat/display.h launcher/chat/editor.c launcher/chat/editor.h \
	launcher/chat/input.c launcher/chat/input.h launcher/chat/streamed_reply.c launcher/chat/streamed_reply.h \
	launcher/chat/terminal.c launcher/chat/terminal.h \
	launcher/admin/state_directory.c \
	launcher/gateway/fallback.c launcher/gateway/fallback.h launcher/gateway/gateway.c launcher/gateway/relay.c \
	launcher/gateway/relay.h \
	launcher/options/configuration.c launcher/options/configuration.h launcher/options/options.c \
	launcher/options/options.h launcher/options/table.c launcher/options/table.h \
	launcher/placement/hardware_units.c launcher/placement/hardware_units.h launcher/placement/host.h \
	launcher/placement/host_allocator.c launcher/placement/host_allocator.h launcher/placement/hostlist.c \
	launcher/placement/hostlist.h launcher/placement/inventory.c launcher/placement/inventory.h \
	launcher/placement/memory_budgets.c launcher/placement/memory_budgets.h launcher/placement/rank_placement.c \
	launcher/placement/rank_placement.h launcher/placement/report.c launcher/placement/report.h \
	launcher/placement/sizing.c launcher/placement/sizing.h launcher/placement/visible_gpus.c \
	launcher/placement/visible_gpus.h \
	launcher/placement/pipeline_stages.c launcher/placement/pipeline_stages.h \
	launcher/supervise/first_job.c launcher/supervise/first_job.h \
	launcher/placement/memory_report.c launcher/placement/memory_report.h launcher/placement/planned_hosts.c \
	launcher/placement/planned_hosts.h \
	launcher/selftest/selftest.c launcher/selftest/transfers.c launcher/selftest/transfers.h \
	launcher/selftest/checks/activation.c launcher/selftest/checks/activation.h \
	launcher/selftest/checks/attention.c launcher/selftest/checks/attention.h launcher/selftest/checks/formula.c \
	launcher/selftest/checks/formula.h launcher/selftest/checks/harness.c launcher/selftest/checks/harness.h \
	launcher/selftest/checks/attention_chunks.c launcher/selftest/checks/chunks.c launcher/selftest/checks/chunks.h \
	launcher/selftest/checks/dimuon.c \
	launcher/selftest/checks/indexer.c \
	launcher/selftest/checks/latent.c \
	launcher/selftest/checks/logit_rows.c launcher/selftest/checks/logit_rows.h \
	launcher/selftest/checks/penalties.c launcher/selftest/checks/summaries.c \
	launcher/selftest/checks/vision.c \
	launcher/selftest/checks/piecewise.c launcher/selftest/checks/piecewise.h \
	launcher/selftest/checks/linear.c launcher/selftest/checks/logits.c launcher/selftest/checks/network.c \
	launcher/selftest/checks/network.h launcher/selftest/checks/pages.c launcher/selftest/checks/recurrence.c \
	launcher/selftest/checks/routing.c launcher/selftest/checks/routing.h launcher/selftest/checks/rows.c \
	launcher/selftest/checks/ngrams.c launcher/selftest/checks/streams.c \
	launcher/serve/binding.c launcher/serve/binding.h launcher/serve/discovery.c launcher/serve/head.c \
	launcher/serve/revisions.c launcher/serve/revisions.h \
	launcher/serve/rank.h launcher/serve/serve.c launcher/serve/startup_log.c launcher/serve/startup_log.h \
	launcher/serve/stop_signal.c launcher/serve/stop_signal.h launcher/serve/worker.c \
	launcher/supervise/job_layout.c launcher/supervise/job_layout.h launcher/supervise/launch.c \
	launcher/supervise/mpirun.c launcher/supervise/mpirun.h launcher/supervise/temp_dirs.c \
	launcher/supervise/temp_dirs.h \
	$(MODEL_SOURCES) $(TEXT_SOURCES) $(IMAGE_SOURCES)
include image/sources.am
include model/sources.am
include text/sources.am

# The CPU's operations are built once for each instruction set. No fuzzer reaches them, so they do without its coverage
# counters, which are slow to compile and to run.
CPU_OPS = \
	kernels/cpu/ops/adamw.c kernels/cpu/ops/attention.c kernels/cpu/ops/attention.h \
	kernels/cpu/ops/attention_backward.c kernels/cpu/ops/convolution.c kernels/cpu/ops/delta_rule.c \
	kernels/cpu/ops/attention_keys.c \
	kernels/cpu/ops/mamba_scan.c kernels/cpu/ops/scan.c kernels/cpu/ops/scan.h \
	kernels/cpu/ops/dot_products.c kernels/cpu/ops/dot_products.h kernels/cpu/ops/gated_norm.c kernels/cpu/ops/heads.c \
	kernels/cpu/ops/dimuon.c \
	kernels/cpu/ops/indexer.c \
	kernels/cpu/ops/attention_bidirectional.c kernels/cpu/ops/vision.c \
	kernels/cpu/ops/latent.c kernels/cpu/ops/latent_heads.c \
	kernels/cpu/ops/linear.c kernels/cpu/ops/linear.h kernels/cpu/ops/logits.c kernels/cpu/ops/matmul.c \
	kernels/cpu/ops/matmul.h kernels/cpu/ops/ops.c kernels/cpu/ops/ops.h kernels/cpu/ops/recurrence.h \
	kernels/cpu/ops/quantized.c kernels/cpu/ops/quantized.h \
	kernels/cpu/ops/ngrams.c kernels/cpu/ops/streams.c \
	kernels/cpu/ops/routing.c kernels/cpu/ops/rows.c kernels/cpu/ops/simd.h kernels/cpu/ops/simd_avx2.h \
	kernels/cpu/ops/simd_avx512.h kernels/cpu/ops/simd_portable.h kernels/cpu/ops/simd_x86.h kernels/cpu/ops/activation.c
libportable_a_SOURCES = $(CPU_OPS)
libportable_a_CFLAGS = $(COMMON_CFLAGS)
if X86_64
noinst_LIBRARIES += libavx2.a libavx512.a
libavx2_a_SOURCES = $(CPU_OPS)
libavx2_a_CFLAGS = $(COMMON_CFLAGS) -DTARGET_AVX2 -mavx2 -mfma -mf16c
libavx512_a_SOURCES = $(CPU_OPS)
libavx512_a_CFLAGS = $(COMMON_CFLAGS) -DTARGET_AVX512 -mavx512f -mfma
endif

include kernels/cuda/module.am
include tests/cuda/stand_in.am

check_PROGRAMS = unit-tests
TESTS = unit-tests
unit_tests_SOURCES = \
	tests/unit/http_fixture.c tests/unit/http_fixture.h tests/unit/test_accounts.c \
	tests/unit/main.c tests/unit/test_codec.c tests/unit/test_database.c tests/unit/test_http.c \
	tests/unit/test_kernels.c tests/unit/test_lifecycle.c tests/unit/test_meters.c tests/unit/test_placement.c \
	tests/unit/test_plan.c tests/unit/test_scaling.c tests/unit/test_sizing.c tests/unit/test_table.c \
	tests/unit/test_stalls.c \
	tests/unit/test_draws.c \
	tests/unit/test_isolation.c \
	tests/unit/test_result_budget.c tests/unit/test_tasks.c \
	tests/unit/unit.h
unit_tests_CFLAGS = $(AM_CFLAGS) $(CMOCKA_CFLAGS)
unit_tests_LDADD = $(LDADD) $(CMOCKA_LIBS)

EXTRA_PROGRAMS = bench-product $(FUZZERS) $(TEXT_DRIVERS)
include tests/text/drivers.am
EXTRA_PROGRAMS += image-decode
image_decode_SOURCES = tests/image/decode.c
bench_product_SOURCES = scripts/benchmarks/product.c
include tests/cuda/trace/trace.am

# These need CC=clang, --enable-sanitizers and --enable-fuzzers.
FUZZERS = fuzz-body fuzz-config fuzz-safetensors fuzz-tokenizer
fuzz_body_SOURCES = tests/fuzz/body.c tests/fuzz/fuzz.h
fuzz_body_LDFLAGS = -fsanitize=fuzzer
FUZZERS += fuzz-template
fuzz_template_SOURCES = tests/fuzz/template.c tests/fuzz/fuzz.h
fuzz_template_LDFLAGS = -fsanitize=fuzzer
fuzz_config_SOURCES = tests/fuzz/config.c tests/fuzz/fuzz.h
fuzz_config_LDFLAGS = -fsanitize=fuzzer
fuzz_safetensors_SOURCES = tests/fuzz/safetensors.c tests/fuzz/fuzz.h
fuzz_safetensors_LDFLAGS = -fsanitize=fuzzer
fuzz_tokenizer_SOURCES = tests/fuzz/tokenizer.c tests/fuzz/fuzz.h
fuzz_tokenizer_LDFLAGS = -fsanitize=fuzzer
FUZZERS += fuzz-reply
fuzz_reply_SOURCES = tests/fuzz/reply.c tests/fuzz/fuzz.h
fuzz_reply_LDFLAGS = -fsanitize=fuzzer
FUZZERS += fuzz-image
fuzz_image_SOURCES = tests/fuzz/image.c tests/fuzz/fuzz.h
fuzz_image_LDFLAGS = -fsanitize=fuzzer
.PHONY: fuzzers
fuzzers: $(FUZZERS) unit-tests

nodist_libtinkerd_a_SOURCES = api/codec/wire.pb-c.c api/page/files.c
BUILT_SOURCES = api/codec/wire.pb-c.h model/families/list.h
CLEANFILES = $(nodist_libtinkerd_a_SOURCES) $(BUILT_SOURCES) tinkerd.1 $(EXTRA_PROGRAMS) $(CUDA_PRODUCTS) $(STAND_IN_PRODUCTS) \
	$(TRACE_PRODUCTS)
api/codec/wire.pb-c.c: api/codec/wire.pb-c.h
api/codec/wire.pb-c.h: api/codec/wire.proto
	$(AM_V_GEN)$(PROTOC_C) --proto_path=$(srcdir) --c_out=. $(srcdir)/api/codec/wire.proto

PAGE = api/page/chat.js api/page/page.css api/page/page.html api/page/page.js
api/page/files.c: $(PAGE)
	@$(MKDIR_P) $(@D)
	$(AM_V_GEN)for file in $^; do \
		echo "const unsigned char $$(basename $$file | tr . _)[] = {" && od -An -v -tu1 $$file | sed 's/[0-9][0-9]*/&,/g' && echo '0};'; \
	done >$@

# The man page takes its commands and options from the program's own help.
if !CROSS_COMPILING
man1_MANS = tinkerd.1
endif
tinkerd.1: docs/tinkerd.1.in scripts/lib/man-page.sh tinkerd
	$(AM_V_GEN)$(srcdir)/scripts/lib/man-page.sh ./tinkerd <$< >$@.new && mv $@.new $@

dist_doc_DATA = \
	LICENSE README.md docs/api.md docs/architecture.md docs/configuration.md docs/contributing.md docs/durability.md \
	docs/families.md docs/sizing.md \
	docs/optimizers.md \
	docs/images.md docs/losses.md \
	docs/image-files.md \
	docs/chat.md docs/chat-models.md \
	docs/formats.md docs/getting-started.md docs/gpus.md docs/models.md docs/performance.md docs/performance.svg \
	docs/running.md docs/status-page.png docs/watching.md
examplesdir = $(docdir)/examples
dist_examples_DATA = \
	scripts/examples/bookings.jsonl scripts/examples/chat.py scripts/examples/export.py scripts/examples/preference.py \
	scripts/examples/reinforcement.py scripts/examples/supervised.py \
	scripts/examples/images.py \
	scripts/slurm/cpu-head-gpu-workers.sbatch scripts/slurm/many-nodes.sbatch scripts/slurm/one-node.sbatch \
	scripts/slurm/many-gpu-nodes.sbatch scripts/slurm/one-gpu-node.sbatch

EXTRA_DIST = \
	$(PAGE) $(KERNELS) $(KERNEL_INCLUDES) $(STAND_IN) $(STAND_IN_INCLUDES) $(TRACE) \
	.ci .clang-format .clang-tidy api/codec/wire.proto docs/tinkerd.1.in pyproject.toml scripts tests/e2e
