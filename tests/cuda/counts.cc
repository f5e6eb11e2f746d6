/* Counts the kernels' bank conflicts, uncoalesced loads and bytes, from the accesses that the compiler's
 * instrumentation reports one by one.
 *
 * Lanes run one after another, so a warp's instruction has to be reassembled. It consists of the accesses that the
 * lanes make at one code address, in the same iteration of a main loop, and as the same occurrence within that
 * iteration. */
#include "tests/cuda/names.h"
#include "tests/cuda/threads.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <sanitizer/common_interface_defs.h>
#include <set>
#include <utility>
#include <vector>

using namespace stand_in;

static const char *const report_path = getenv("STAND_IN_COUNTS");
const bool stand_in::counting = report_path && *report_path;

namespace
{

constexpr size_t BANKS = 32, BANK_WIDTH = 4, SECTOR = 32;

struct byte_range {
    uintptr_t address;
    size_t size;
};

struct instruction {
    size_t width; /* bytes in the widest of the lanes' accesses */
    byte_range lanes[LANES];
};

/* The accesses of one code address to one kind of memory (shared or global), in the running warp's round. */
struct site_in_round {
    unsigned thread, iteration, occurrence; /* identify the last access that was added */
    std::map<std::pair<unsigned, unsigned>, instruction> instructions;
};

struct costs {
    size_t shared_instructions, bank_conflicts, global_loads, excess_sectors;
};

struct launch_bytes {
    size_t declared, read, written;
};

struct kernel_counts {
    size_t launches, mma;
    launch_bytes total, worst;
    std::map<const void *, costs> sites;
    std::set<std::pair<const char *, int>> barriers;
};

/* Which bytes of a sector the running launch has read and written, with a bit for each byte. */
struct sector_use {
    uint32_t read, written;
};

uintptr_t device_start;
size_t device_size;
sector_use *sectors;
std::vector<sector_use *> used_sectors;

unsigned loop_depth[MAX_THREADS], iterations[LANES];
std::map<std::pair<const void *, bool>, site_in_round> round_sites; /* true for shared memory */
kernel_counts running;
std::map<const void *, kernel_counts> kernels;

/* Calls visit(sector, bytes) for each sector that an access touches. `bytes` has a bit for each byte touched. */
template <class Visit> void for_each_sector(byte_range range, Visit visit)
{
    for (size_t length; range.size > 0; range.address += length, range.size -= length) {
        length = std::min(range.size, SECTOR - range.address % SECTOR);
        visit(range.address / SECTOR, (uint32_t)(((1ULL << length) - 1) << range.address % SECTOR));
    }
}

/* A wavefront serves one word of each bank, to any number of lanes. Accesses of 8 bytes are served half a warp at a
 * time, and those of 16 bytes a quarter: for ldmatrix, that is one of its matrices. */
size_t excess_wavefronts(const instruction &warp_access)
{
    size_t excess = 0, lanes_per_phase = LANES * BANK_WIDTH / std::max(warp_access.width, BANK_WIDTH);
    for (size_t first = 0; first < LANES; first += lanes_per_phase) {
        uintptr_t served[LANES];
        size_t count = 0, wavefronts = 1, in_bank[BANKS] = {};
        for (size_t lane = first; lane < first + lanes_per_phase; lane++) {
            uintptr_t word =
                warp_access.lanes[lane].address / BANK_WIDTH; /* aligned accesses collide in their first word */
            if (warp_access.lanes[lane].size == 0 || std::find(served, served + count, word) != served + count)
                continue;
            served[count++] = word;
            wavefronts = std::max(wavefronts, ++in_bank[word % BANKS]);
        }
        excess += wavefronts - 1;
    }
    return excess;
}

size_t excess_sectors(const instruction &warp_access)
{
    std::map<uintptr_t, uint32_t> touched;
    for (byte_range each : warp_access.lanes)
        for_each_sector(each, [&](uintptr_t sector, uint32_t bytes) { touched[sector] |= bytes; });
    size_t distinct_bytes = 0;
    for (auto [sector, bytes] : touched)
        distinct_bytes += __builtin_popcount(bytes);
    return touched.size() - (distinct_bytes + SECTOR - 1) / SECTOR;
}

void add_to_instruction(const void *site, bool shared, byte_range range)
{
    unsigned lane = threadIdx.x % LANES;
    site_in_round &state = round_sites[{site, shared}];
    if (state.thread != threadIdx.x || state.iteration != iterations[lane])
        state.occurrence = 0;
    state.thread = threadIdx.x;
    state.iteration = iterations[lane];
    instruction &warp_access = state.instructions[{state.iteration, state.occurrence++}];
    warp_access.width = std::max(warp_access.width, range.size);
    warp_access.lanes[lane] = range;
}

void mark_bytes(access_kind kind, byte_range range)
{
    for_each_sector({range.address - device_start, range.size}, [&](uintptr_t sector, uint32_t bytes) {
        sector_use &use = sectors[sector];
        if (!use.read && !use.written)
            used_sectors.push_back(&use);
        if (kind == LOAD)
            use.read |= bytes & ~use.written; /* bytes that the launch wrote itself are not input */
        else
            use.written |= bytes;
    });
}

/* Returns the error of the declared bytes, relative to those touched. The constant discounts small launches. */
double declaration_error(launch_bytes bytes)
{
    double touched = (double)(bytes.read + bytes.written);
    return std::abs((double)bytes.declared - touched) / (touched + 20480);
}

/* Returns the symbolizer's frames for an address, from the innermost inlined function to the function that contains
 * it. */
std::vector<std::string> symbolize(const void *return_address, const char *format)
{
    char text[16384] = "";
    std::vector<std::string> frames;
    __sanitizer_symbolize_pc((void *)return_address, format, text, sizeof text - 1);
    for (const char *frame = text; *frame; frame += strlen(frame) + 1)
        frames.push_back(frame);
    return frames;
}

std::string source_lines(const void *site)
{
    std::string lines;
    for (const std::string &frame : symbolize(site, "%s:%l"))
        if (frame.find("tests/cuda/include/") == std::string::npos)
            lines += (lines.empty() ? "" : " from ") + frame.substr(frame.rfind('/') + 1);
    return lines;
}

void add(costs &sum, const costs &more)
{
    sum.shared_instructions += more.shared_instructions;
    sum.bank_conflicts += more.bank_conflicts;
    sum.global_loads += more.global_loads;
    sum.excess_sectors += more.excess_sectors;
}

void write_costs(FILE *file, const costs &cost)
{
    fprintf(file, R"("shared_instructions": %zu, "bank_conflicts": %zu, "global_loads": %zu, "excess_sectors": %zu)",
            cost.shared_instructions, cost.bank_conflicts, cost.global_loads, cost.excess_sectors);
}

void write_bytes(FILE *file, const char *key, launch_bytes bytes)
{
    fprintf(file, R"(, "%s": {"declared": %zu, "read": %zu, "written": %zu})", key, bytes.declared, bytes.read,
            bytes.written);
}

void write_kernel(FILE *file, const void *kernel, const kernel_counts &counts)
{
    costs total = {};
    std::map<std::string, costs> offenders;
    for (const auto &[site, cost] : counts.sites) {
        add(total, cost);
        if (cost.bank_conflicts + cost.excess_sectors > 0)
            add(offenders[source_lines(site)], cost);
    }
    fprintf(file, R"({"kernel": "%s", "launches": %zu, "mma": %zu, )",
            short_kernel_name(symbolize((const char *)kernel + 1, "%f").back()).c_str(), counts.launches, counts.mma);
    write_costs(file, total);
    write_bytes(file, "bytes", counts.total);
    write_bytes(file, "worst_launch", counts.worst);
    fputs(R"(, "offenders": {)", file);
    for (const char *comma = ""; const auto &[lines, cost] : offenders) {
        fprintf(file, R"(%s"%s": {)", std::exchange(comma, ", "), lines.c_str());
        write_costs(file, cost);
        fputs("}", file);
    }
    fputs(R"(}, "barriers": [)", file);
    for (const char *comma = ""; auto [path, line] : counts.barriers)
        fprintf(file, R"(%s"%s:%d")", std::exchange(comma, ", "), basename(path), line);
    fputs("]}\n", file);
}

/* Counts a copy of a structure as a series of 4-byte accesses. */
NO_SANITIZE void count_words(const void *site, access_kind kind, const void *start, size_t size)
{
    for (size_t done = 0; counting && done < size; done += BANK_WIDTH)
        count_access(site, kind, (const char *)start + done, size - done < BANK_WIDTH ? size - done : BANK_WIDTH);
}

} // namespace

NO_SANITIZE void stand_in::count_access(const void *site, access_kind kind, const void *address, size_t size)
{
    byte_range range = {(uintptr_t)address, size};
    bool shared = range.address - (uintptr_t)shared_start < shared_size;
    if (!shared && range.address - device_start >= device_size)
        return;
    if (!shared)
        mark_bytes(kind, range);
    if (loop_depth[threadIdx.x] > 0 && (shared || kind == LOAD))
        add_to_instruction(site, shared, range);
}

void stand_in::count_mma()
{
    running.mma++;
}

void stand_in::count_barrier(const char *file, int line)
{
    if (threadIdx.x % LANES == 0)
        running.barriers.insert({file, line});
}

void stand_in::enter_main_loop()
{
    loop_depth[threadIdx.x]++;
    iterations[threadIdx.x % LANES]++;
}

void stand_in::leave_main_loop()
{
    loop_depth[threadIdx.x]--;
}

NO_SANITIZE void stand_in::count_round()
{
    memset(iterations, 0, sizeof iterations);
    for (const auto &[where, site] : round_sites)
        for (const auto &[when, warp_access] : site.instructions) {
            bool shared = where.second;
            if (warp_access.width > 0)
                add(running.sites[where.first], shared ? costs{1, excess_wavefronts(warp_access), 0, 0}
                                                       : costs{0, 0, 1, excess_sectors(warp_access)});
        }
    round_sites.clear();
}

void stand_in::start_counts(const char *device_memory, size_t size)
{
    device_start = (uintptr_t)device_memory;
    device_size = size;
    free(sectors);
    sectors = (sector_use *)calloc(size / SECTOR + 1, sizeof *sectors);
}

void stand_in::count_launch(const void *kernel, size_t declared_bytes)
{
    launch_bytes bytes = {declared_bytes, 0, 0};
    for (sector_use *use : used_sectors) {
        bytes.read += __builtin_popcount(use->read);
        bytes.written += __builtin_popcount(use->written);
        *use = {};
    }
    used_sectors.clear();
    kernel_counts &all = kernels[kernel];
    all.launches++;
    all.mma += running.mma;
    all.total = {all.total.declared + bytes.declared, all.total.read + bytes.read, all.total.written + bytes.written};
    if (declaration_error(bytes) >= declaration_error(all.worst))
        all.worst = bytes;
    for (const auto &[site, cost] : running.sites)
        add(all.sites[site], cost);
    all.barriers.merge(running.barriers);
    running = {};
}

void stand_in::write_counts()
{
    FILE *file = fopen(report_path, "w");
    if (!file)
        refuse("cannot write the file that STAND_IN_COUNTS names");
    for (const auto &[kernel, counts] : kernels)
        write_kernel(file, kernel, counts);
    fclose(file);
}

/* The callbacks that -fsanitize-coverage=trace-loads,trace-stores inserts before each access. */
#define OBSERVER(name, kind, size)                                                \
    extern "C" NO_SANITIZE void __sanitizer_cov_##name##size(const void *address) \
    {                                                                             \
        if (counting)                                                             \
            count_access(__builtin_return_address(0), kind, address, size);       \
    }
#define OBSERVERS(size) OBSERVER(load, LOAD, size) OBSERVER(store, STORE, size)

OBSERVERS(1)
OBSERVERS(2)
OBSERVERS(4)
OBSERVERS(8)
OBSERVERS(16)

/* include/cuda_runtime.h redirects the compiler's own copies and fills to these two functions. */
extern "C" void *stand_in_memmove(void *to, const void *from, size_t size)
{
    count_words(__builtin_return_address(0), LOAD, from, size);
    count_words((const char *)__builtin_return_address(0) - 1, STORE, to, size);
    return memmove(to, from, size);
}

extern "C" void *stand_in_memset(void *to, int value, size_t size)
{
    count_words(__builtin_return_address(0), STORE, to, size);
    return memset(to, value, size);
}
