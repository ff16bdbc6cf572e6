/* A stand-in for libnvidia-ml.so.1. nvml.py builds it and writes its state.
 *
 * Every call reads the file named by FAKE_NVML_STATE afresh. Its lines are "SCOPE KEY VALUE", where the
 * scope is 0 for the driver and otherwise the number of a device, which is also that device's handle.
 * With -DOLD_DRIVER the newer symbols are left out.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

enum {
    SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7, TIMEOUT = 10, IN_USE = 19, INSUFFICIENT_RESOURCES = 23,
    ARGUMENT_VERSION_MISMATCH = 25, UNKNOWN = 999,
};
enum { HANG = -1, CRASH = -2 };
enum { DRIVER = 0, MAX_DEVICES = 256, MAX_LIST = 2048, XID_EVENT = 8, LINK_TO_GPU = 0, LINK_TO_SWITCH = 2 };

typedef unsigned long long u64;
typedef uintptr_t device_t;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char address[32]; } pci_t;
typedef struct { u64 total, free, used; } memory_t;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2_t;
typedef struct { unsigned gpu, memory; } rates_t;
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } process_t;
typedef struct { unsigned pid; u64 microseconds; unsigned sm, memory, encoder, decoder; } sample_t;
typedef struct { device_t device; u64 type, data; unsigned gpu_instance, compute_instance; } event_t;
typedef struct { char watched[MAX_DEVICES]; unsigned delivered[MAX_DEVICES]; } event_set_t;

static char state[1 << 20];
static long long items[MAX_LIST];
static int opened;

static void load_parts(void);

static const char *beside(const char *suffix) {
    static char path[PATH_MAX];
    const char *own = getenv("FAKE_NVML_STATE");
    snprintf(path, sizeof path, "%s.%s", own ? own : "", suffix);
    return path;
}

static const char *numbered(const char *word, unsigned n) {
    static char key[64];
    snprintf(key, sizeof key, "%s%u", word, n);
    return key;
}

static void load(void) {
    const char *path = getenv("FAKE_NVML_STATE");
    FILE *file = path ? fopen(path, "r") : NULL;
    size_t size = file ? fread(state + 1, 1, sizeof state - 2, file) : 0;
    if (file) fclose(file);
    state[0] = '\n';
    state[size + 1] = '\0';
    load_parts();
}

static const char *find(device_t scope, const char *key) {
    char start[128];
    int length = snprintf(start, sizeof start, "\n%lu %s ", (unsigned long)scope, key);
    const char *line = strstr(state, start);
    return line ? line + length : NULL;
}

static long long number(device_t scope, const char *key) {
    const char *value = find(scope, key);
    return value ? atoll(value) : 0;
}

/* Fills `items` and returns their count. */
static unsigned list(device_t scope, const char *key) {
    const char *at = find(scope, key);
    unsigned count = 0;
    while (at && *at != '\n' && count < MAX_LIST) items[count++] = strtoll(at, (char **)&at, 10);
    return count;
}

static int text(device_t scope, const char *key, char *out, unsigned room) {
    const char *value = find(scope, key);
    if (!value) return NOT_SUPPORTED;
    size_t length = strcspn(value, "\n");
    if (length >= room) return INSUFFICIENT_SIZE;
    memcpy(out, value, length);
    out[length] = '\0';
    return SUCCESS;
}

static int reading(device_t device, const char *key, unsigned *out) {
    if (!find(device, key)) return NOT_SUPPORTED;
    *out = number(device, key);
    return SUCCESS;
}

/* Returns an error code, unless the fault is one from which no call returns. */
static int suffer(int fault) {
    if (fault == CRASH) raise(SIGSEGV);
    if (fault != HANG) return fault;
    FILE *file = fopen(beside("hung"), "a");
    if (file) {
        fprintf(file, "%d\n", getpid());
        fclose(file);
    }
    for (;;) pause();
}

static int fault_of(device_t scope, const char *function) {
    return suffer(number(scope, find(scope, function) ? function : "fault"));
}

static int enter(device_t device, const char *function) {
    if (!opened) return UNINITIALIZED;
    load();
    int fault = fault_of(DRIVER, function);
    if (fault || device == DRIVER) return fault;
    if (!find(device, "uuid")) return INVALID_ARGUMENT;
    return fault_of(find(device, "card") ? (device_t)number(device, "card") : device, function);
}

#define TRY(call) do { int code = (call); if (code) return code; } while (0)
#define ENTER(device) TRY(enter(device, __func__))
#define VERSION_2(out) (sizeof *(out) | 2 << 24)

/* The driver */

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    load();
    int fault = fault_of(DRIVER, __func__);
    opened += !fault;
    return fault;
}

int nvmlShutdown(void) { return opened ? (opened--, SUCCESS) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { (void)code; return "Error of the stand-in"; }

int nvmlSystemGetDriverVersion(char *out, unsigned room) {
    ENTER(DRIVER);
    return text(DRIVER, "driver_version", out, room);
}

int nvmlSystemGetCudaDriverVersion(unsigned *out) { ENTER(DRIVER); return reading(DRIVER, "cuda", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { ENTER(DRIVER); *out = list(DRIVER, "cards"); return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device_t *out) {
    ENTER(DRIVER);
    if (index >= list(DRIVER, "cards")) return INVALID_ARGUMENT;
    *out = items[index];
    return fault_of(*out, __func__);
}

/* A card */

static int pci_of(device_t device, pci_t *out) {
    memset(out, 0, sizeof *out);
    int code = text(device, "pci", out->address, sizeof out->address);
    sscanf(out->address, "%x:%x:%x", &out->domain, &out->bus, &out->device);
    return code;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, device_t *out) {
    ENTER(DRIVER);
    pci_t wanted, pci;
    unsigned function;
    if (sscanf(address, "%x:%x:%x.%x", &wanted.domain, &wanted.bus, &wanted.device, &function) != 4)
        return INVALID_ARGUMENT;
    for (unsigned at = 0, count = list(DRIVER, "cards"); at < count && !function; at++) {
        if (pci_of(items[at], &pci)) continue;
        if (pci.domain == wanted.domain && pci.bus == wanted.bus && pci.device == wanted.device)
            return fault_of(*out = items[at], __func__);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(device_t d, char *out, unsigned room) { ENTER(d); return text(d, "uuid", out, room); }
int nvmlDeviceGetName(device_t d, char *out, unsigned room) { ENTER(d); return text(d, "model", out, room); }
int nvmlDeviceGetPciInfo_v3(device_t d, pci_t *out) { ENTER(d); return pci_of(d, out); }
int nvmlDeviceGetPowerUsage(device_t d, unsigned *out) { ENTER(d); return reading(d, "power", out); }
int nvmlDeviceGetEnforcedPowerLimit(device_t d, unsigned *out) { ENTER(d); return reading(d, "limit", out); }

int nvmlDeviceGetComputeMode(device_t d, unsigned *out) { ENTER(d); return reading(d, "compute_mode", out); }

int nvmlDeviceGetTemperature(device_t d, unsigned sensor, unsigned *out) {
    ENTER(d);
    return sensor ? INVALID_ARGUMENT : reading(d, "temperature", out);
}

int nvmlDeviceGetUtilizationRates(device_t d, rates_t *out) {
    ENTER(d);
    out->memory = 0;
    return number(d, "mig_mode") ? NOT_SUPPORTED : reading(d, "utilization", &out->gpu);
}

int nvmlDeviceGetMemoryInfo(device_t d, memory_t *out) {
    ENTER(d);
    if (!find(d, "total")) return NOT_SUPPORTED;
    out->total = number(d, "total");
    out->used = number(d, "used");
    if (number(d, "reserve_is_used")) out->used += number(d, "reserved");
    else out->total -= number(d, "reserved");
    out->free = out->total > out->used ? out->total - out->used : 0;
    return SUCCESS;
}

/* Processes. A list holds a pid and its bytes, -1 if unknown, for each. */

static int processes(device_t d, const char *key, unsigned *count, process_t *out) {
    if (number(d, "mig_mode") || number(d, "no_process_list")) return NOT_SUPPORTED;
    unsigned room = *count;
    *count = list(d, key) / 2;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < *count; at++) out[at] = (process_t){items[2 * at], items[2 * at + 1], ~0u, ~0u};
    return SUCCESS;
}

#define PROCESSES(function, key) \
    int function(device_t d, unsigned *count, process_t *out) { ENTER(d); return processes(d, key, count, out); }

PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2, "compute")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v2, "graphics")

/* The list "samples" holds a pid and its percent for each busy process. */
int nvmlDeviceGetProcessUtilization(device_t d, sample_t *out, unsigned *count, u64 since) {
    ENTER(d);
    if (number(d, "mig_mode") || !find(d, "samples")) return NOT_SUPPORTED;
    u64 now = time(NULL) * 1000000ull;
    unsigned room = out ? *count : 0;
    *count = since < now ? list(d, "samples") / 2 : 0;
    if (!*count) return NOT_FOUND;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < *count; at++) out[at] = (sample_t){items[2 * at], now, items[2 * at + 1], 0, 0, 0};
    return SUCCESS;
}

/* MIG. The key "slotN" holds the device at that index, and is missing at a gap. */

int nvmlDeviceGetMigMode(device_t d, unsigned *current, unsigned *pending) {
    ENTER(d);
    reading(d, "mig_mode", pending);
    return reading(d, "mig_mode", current);
}

int nvmlDeviceGetMaxMigDeviceCount(device_t d, unsigned *out) { ENTER(d); return reading(d, "slots", out); }

int nvmlDeviceGetMigDeviceHandleByIndex(device_t d, unsigned slot, device_t *out) {
    ENTER(d);
    *out = number(d, numbered("slot", slot));
    return *out ? SUCCESS : NOT_FOUND;
}

#include "nvml_mig.c"

/* vGPU types. The list "vgpus" holds a card's ids, and each fact's key ends in the id. */

int nvmlDeviceGetSupportedVgpus(device_t d, unsigned *count, unsigned *out) {
    ENTER(d);
    unsigned room = *count;
    *count = list(d, "vgpus");
    if (!*count) return NOT_SUPPORTED;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < *count; at++) out[at] = items[at];
    return SUCCESS;
}

/* A type is answered for by the first card that has it. */
static int enter_type(unsigned id, const char *function, device_t *card) {
    TRY(enter(DRIVER, function));
    for (unsigned at = 0, count = list(DRIVER, "cards"); at < count; at++)
        if (find(*card = items[at], numbered("vgpu_name", id))) return fault_of(*card, function);
    return INVALID_ARGUMENT;
}

#define ENTER_TYPE(id, card) device_t card; TRY(enter_type(id, __func__, &card))

int nvmlVgpuTypeGetName(unsigned id, char *out, unsigned *room) {
    ENTER_TYPE(id, d);
    return text(d, numbered("vgpu_name", id), out, *room);
}

int nvmlVgpuTypeGetFramebufferSize(unsigned id, u64 *out) {
    ENTER_TYPE(id, d);
    *out = number(d, numbered("vgpu_mib", id)) << 20;
    return SUCCESS;
}

int nvmlVgpuTypeGetNumDisplayHeads(unsigned id, unsigned *out) {
    ENTER_TYPE(id, d);
    return reading(d, numbered("vgpu_heads", id), out);
}

int nvmlVgpuTypeGetFrameRateLimit(unsigned id, unsigned *out) {
    ENTER_TYPE(id, d);
    return reading(d, numbered("vgpu_frame_rate", id), out);
}

int nvmlVgpuTypeGetResolution(unsigned id, unsigned head, unsigned *width, unsigned *height) {
    (void)head;
    ENTER_TYPE(id, d);
    if (list(d, numbered("vgpu_resolution", id)) != 2) return NOT_SUPPORTED;
    *width = items[0];
    *height = items[1];
    return SUCCESS;
}

int nvmlVgpuTypeGetMaxInstances(device_t d, unsigned id, unsigned *out) {
    ENTER(d);
    return find(d, numbered("vgpu_name", id)) ? reading(d, numbered("vgpu_most", id), out) : INVALID_ARGUMENT;
}

/* NVLink. The list "links" holds the device at each link's far end, or 0 for a switch. */

static int far_end(device_t d, unsigned link, device_t *out) {
    unsigned count = list(d, "links");
    if (link >= count) return count ? INVALID_ARGUMENT : NOT_SUPPORTED;
    *out = items[link];
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(device_t d, unsigned link, unsigned *active) {
    ENTER(d);
    *active = 1;
    return far_end(d, link, &d);
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(device_t d, unsigned link, pci_t *out) {
    ENTER(d);
    int code = far_end(d, link, &d);
    return code ? code : pci_of(d, out);
}

/* Events. As with the real driver, a set sees only the XIDs raised after the card was registered. */

int nvmlEventSetCreate(event_set_t **out) { ENTER(DRIVER); *out = calloc(1, sizeof **out); return SUCCESS; }
int nvmlEventSetFree(event_set_t *set) { free(set); return SUCCESS; }

int nvmlDeviceRegisterEvents(device_t d, u64 types, event_set_t *set) {
    ENTER(d);
    if (d >= MAX_DEVICES) return INVALID_ARGUMENT;
    set->watched[d] = (types & XID_EVENT) != 0;
    set->delivered[d] = list(d, "xids");
    return SUCCESS;
}

int nvmlEventSetWait_v2(event_set_t *set, event_t *out, unsigned milliseconds) {
    ENTER(DRIVER);
    for (device_t d = 1; d < MAX_DEVICES; d++) {
        if (set->watched[d] && set->delivered[d] < list(d, "xids")) {
            *out = (event_t){d, XID_EVENT, items[set->delivered[d]++], ~0u, ~0u};
            return SUCCESS;
        }
    }
    if (milliseconds) usleep(milliseconds * 1000);
    return TIMEOUT;
}

#ifndef OLD_DRIVER

PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, "compute")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, "graphics")

int nvmlSystemGetCudaDriverVersion_v2(unsigned *out) { ENTER(DRIVER); return reading(DRIVER, "cuda", out); }

int nvmlDeviceGetNumaNodeId(device_t d, unsigned *out) { ENTER(d); return reading(d, "numa_node", out); }

int nvmlDeviceGetMemoryInfo_v2(device_t d, memory_v2_t *out) {
    ENTER(d);
    if (out->version != VERSION_2(out)) return ARGUMENT_VERSION_MISMATCH;
    if (!find(d, "total")) return NOT_SUPPORTED;
    out->total = number(d, "total");
    out->reserved = number(d, "reserved");
    out->used = number(d, "used");
    u64 taken = out->reserved + out->used;
    out->free = out->total > taken ? out->total - taken : 0;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(device_t d, unsigned link, unsigned *out) {
    ENTER(d);
    int code = far_end(d, link, &d);
    *out = d ? LINK_TO_GPU : LINK_TO_SWITCH;
    return code;
}

#endif
