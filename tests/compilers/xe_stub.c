// Answers in place of Intel's "xe" kernel driver, so that ANV opens a GPU that is not there. Nothing executes.
// Preload it, and describe the GPU in XE_STUB_GPU (see families.py). The layouts are those of Linux's xe_drm.h and drm.h.
#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { INTEL = 0x8086, REVISION = 8, HOST_GIB = 16, HOST_PAGE = 4096, DEVICE_PAGE = 65536, MOST_HANDLES = 1 << 16 };

static struct {
    unsigned pci_id, major, minor, cores, eus_per_core, threads_per_eu, memory_gib;
} gpu;

// The device node is a sparse file, which also backs every buffer that the driver maps.
static char node_path[32];
static ino_t node_inode;
static atomic_uint last_handle;
static _Atomic uint64_t next_offset = DEVICE_PAGE;
static uint64_t buffer_offsets[MOST_HANDLES];

// libdrm's drmDevice and its parts.
static char *nodes[] = {node_path, node_path, node_path};
static struct { uint16_t domain; uint8_t bus, device, function; } pci_address = {.bus = 3};
static struct { uint16_t vendor, device, subvendor, subdevice; uint8_t revision; } pci = {INTEL, .revision = REVISION};
static struct {
    char **nodes;
    int available_nodes, bus_type;
    void *address, *ids;
} drm_device = {nodes, .available_nodes = 1 << 2 /* the render node */, .address = &pci_address, .ids = &pci};

__attribute__((constructor)) static void make_node(void) {
    const char *described = getenv("XE_STUB_GPU");
    int file = memfd_create("xe_stub", MFD_CLOEXEC);
    struct stat status;
    if (!described || ftruncate(file, 1ll << 42) || fstat(file, &status) ||
        sscanf(described, "%u %u %u %u %u %u %u", &gpu.pci_id, &gpu.major, &gpu.minor, &gpu.cores, &gpu.eus_per_core,
               &gpu.threads_per_eu, &gpu.memory_gib) != 7) {
        fputs("xe_stub: XE_STUB_GPU must hold seven numbers, and the system must offer memfd_create\n", stderr);
        exit(2);
    }
    node_inode = status.st_ino;
    pci.device = gpu.pci_id;
    snprintf(node_path, sizeof node_path, "/proc/self/fd/%d", file);
}

// libdrm would look for devices in /sys.
int drmGetDevices2(uint32_t flags, void **devices, int room) {
    if (devices && room) *devices = &drm_device;
    return 1;
}

int drmGetDevice2(int file, uint32_t flags, void **device) {
    *device = &drm_device;
    return 0;
}

void drmFreeDevice(void **device) {}
void drmFreeDevices(void **devices, int count) {}

struct query { uint64_t extensions; uint32_t kind, size; void *data; };
struct engine { uint16_t kind, instance, gt, pad; uint64_t reserved[3]; };
struct region { uint16_t kind, instance; uint32_t page; uint64_t size, used, visible, visible_used, reserved[6]; };
struct gt {
    uint16_t kind, tile, id, pad[3];
    uint32_t clock_hz;
    uint64_t near_regions, far_regions;
    uint16_t major, minor, revision, pad2;
    uint64_t reserved[7];
};
struct mask { uint16_t gt, kind; uint32_t bytes; uint64_t bits; };

// The driver asks twice: for the size, and then for the contents.
static int reply(struct query *query, const void *answer, uint32_t size) {
    if (query->size) memcpy(query->data, answer, size);
    query->size = size;
    return 0;
}

static int refuse(void) {
    errno = EINVAL;
    return -1;
}

static int answer_query(struct query *query) {
    enum { ENGINES, MEMORY_REGIONS, CONFIG, GT_LIST, HWCONFIG, TOPOLOGY };
    uint64_t memory = (uint64_t)gpu.memory_gib << 30, cores = (1ull << gpu.cores) - 1;
    switch (query->kind) {
    case ENGINES: {
        enum { RENDER = 0, COPY = 1, COMPUTE = 4 };
        struct { uint64_t count; struct engine each[3]; } engines = {3, {{RENDER}, {COPY}, {COMPUTE}}};
        return reply(query, &engines, sizeof engines);
    }
    case MEMORY_REGIONS: {
        struct { uint64_t count; struct region each[2]; } regions = {
            memory ? 2 : 1,
            {{.page = HOST_PAGE, .size = (uint64_t)HOST_GIB << 30},
             {.kind = 1, .instance = 1, .page = DEVICE_PAGE, .size = memory, .visible = memory}},
        };
        return reply(query, &regions, sizeof regions.count + regions.count * sizeof(struct region));
    }
    case CONFIG: {
        struct { uint64_t count, id, has_memory, alignment, address_bits, priority; } config = {
            5, gpu.pci_id | REVISION << 16, memory > 0, memory ? DEVICE_PAGE : HOST_PAGE, 48, 1};
        return reply(query, &config, sizeof config);
    }
    case GT_LIST: {
        struct { uint64_t count; struct gt only; } list = {
            1, {.clock_hz = 19200000, .near_regions = 1, .major = gpu.major, .minor = gpu.minor, .revision = 4}};
        return reply(query, &list, sizeof list);
    }
    case HWCONFIG: {
        enum { SLICES = 1, CORES = 2, EUS_PER_CORE = 3, THREADS_PER_EU = 15 };
        struct { uint32_t key, words, value; } table[] = {
            {SLICES, 1, 2}, {CORES, 1, gpu.cores}, {EUS_PER_CORE, 1, gpu.eus_per_core},
            {THREADS_PER_EU, 1, gpu.threads_per_eu}};
        return reply(query, table, sizeof table);
    }
    case TOPOLOGY: {
        enum { GEOMETRY_CORES = 1, COMPUTE_CORES, L3_BANKS, EUS };
        struct mask masks[] = {
            {0, GEOMETRY_CORES, 8, cores}, {0, COMPUTE_CORES, 8, cores}, {0, L3_BANKS, 8, 0xff},
            {0, EUS, 8, (1ull << gpu.eus_per_core) - 1}};
        return reply(query, masks, sizeof masks);
    }
    }
    return refuse();
}

static int answer(unsigned command, void *argument) {
    enum {
        VERSION = 0x00, GET_CAP = 0x0c, QUERY = 0x40, CREATE_BUFFER, BUFFER_OFFSET, CREATE_VM, CREATE_QUEUE = 0x46,
        QUEUE_PROPERTY = 0x48, OBSERVATION = 0x4b, CREATE_SYNC = 0xbf, QUERY_SYNC = 0xcb,
    };
    union {
        struct { int numbers[3]; struct { size_t length; char *text; } texts[3]; } version;
        struct { uint64_t which, value; } capability;
        struct { uint64_t extensions, size; uint32_t placement, flags, vm, handle; } buffer;
        struct { uint64_t extensions; uint32_t handle, flags; uint64_t offset; } mapping;
        struct { uint64_t extensions; uint32_t flags, id; } vm;
        struct { uint64_t extensions; uint16_t width, placements; uint32_t vm, flags, id; } queue;
        struct { uint64_t extensions; uint32_t queue, which; uint64_t is_banned; } property;
        struct { uint64_t handles, *points; uint32_t count; } timelines;
        uint32_t sync;
    } *as = argument;
    switch (command) {
    case VERSION:
        for (int i = 0; i < 3; i++) {
            as->version.texts[i].length = 2;
            if (as->version.texts[i].text) memcpy(as->version.texts[i].text, "xe", 2);
        }
        break;
    case GET_CAP: as->capability.value = 1; break;
    case QUERY: return answer_query(argument);
    case CREATE_BUFFER:
        as->buffer.handle = ++last_handle;
        buffer_offsets[as->buffer.handle % MOST_HANDLES] =
            atomic_fetch_add(&next_offset, (as->buffer.size + DEVICE_PAGE - 1) / DEVICE_PAGE * DEVICE_PAGE);
        break;
    case BUFFER_OFFSET: as->mapping.offset = buffer_offsets[as->mapping.handle % MOST_HANDLES]; break;
    case CREATE_VM: as->vm.id = ++last_handle; break;
    case CREATE_QUEUE: as->queue.id = ++last_handle; break;
    case QUEUE_PROPERTY: as->property.is_banned = 0; break;
    case OBSERVATION: return refuse();
    case CREATE_SYNC: as->sync = ++last_handle; break;
    case QUERY_SYNC:  // whatever was submitted has finished
        for (uint32_t i = 0; i < as->timelines.count; i++) as->timelines.points[i] = 1ull << 62;
        break;
    }
    return 0;  // so do binds, submissions, waits and frees
}

int ioctl(int file, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    struct stat status;
    if ((request >> 8 & 0xff) == 'd' && !fstat(file, &status) && status.st_ino == node_inode)
        return answer(request & 0xff, argument);
    return syscall(SYS_ioctl, file, request, argument);
}
