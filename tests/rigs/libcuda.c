/* This is a stand-in libcuda.so.1 with the calls that the self-test makes. libcuda.py drives it.
 *
 * It reads $FAKE_CUDA/devices. The first line there is "INIT_RESULT REVERSED", and each further line is
 * "NAME CARD_NAME FREE_BYTES CONTEXT_BYTES" for a card or a MIG instance, in PCI order.
 * A process that has a context keeps "NAME BYTES" in $FAKE_CUDA/processes/PID.
 *
 * With -DMINIMAL it has neither the primary context, nor cuDeviceGetUuid_v2, nor any optional call.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef CUDA_VERSION /* The real cuda.h was included first, so the compiler checks the signatures and codes. */
#undef cuDeviceGetUuid
#else
typedef enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803,
} CUresult;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct { char bytes[16]; } CUuuid;
#endif

#define MOST 64
#define HANG -1

struct CUctx_st {
    char name[96], card[96];
    unsigned long long free_bytes, context_bytes, used_bytes;
};
typedef struct CUctx_st Device;

static Device devices[MOST], *visible[MOST], *current;
static int device_count, visible_count = -1;

static Device *named(const char *entry, int reversed) {
    char *end;
    long index = strtol(entry, &end, 10);
    if (end != entry && !*end)
        return index < 0 || index >= device_count ? NULL : &devices[reversed ? device_count - 1 - index : index];
    for (int at = 0; at < device_count; at++)
        if (!strncmp(devices[at].name, entry, strlen(entry))) return &devices[at];
    return NULL;
}

CUresult cuInit(unsigned int flags) {
    char path[4096];
    int result, reversed;
    snprintf(path, sizeof path, "%s/devices", getenv("FAKE_CUDA"));
    FILE *file = fopen(path, "r");
    if (flags || !file || fscanf(file, "%d %d", &result, &reversed) != 2) return CUDA_ERROR_INVALID_VALUE;
    Device *next = devices;
    while (next < devices + MOST &&
           fscanf(file, "%95s %95s %llu %llu", next->name, next->card, &next->free_bytes, &next->context_bytes) == 4)
        next++;
    device_count = next - devices;
    fclose(file);
    while (result == HANG) pause();
    if (result) return result;

    /* The real default puts the fastest card first, so a caller must not count on PCI order without this. */
    const char *order = getenv("CUDA_DEVICE_ORDER"), *list = getenv("CUDA_VISIBLE_DEVICES");
    reversed |= !order || strcmp(order, "PCI_BUS_ID");
    visible_count = 0;
    if (!list)
        for (; visible_count < device_count; visible_count++)
            visible[visible_count] = &devices[reversed ? device_count - 1 - visible_count : visible_count];
    for (char *entry = list ? strtok(strdup(list), ",") : NULL; entry && visible_count < MOST; entry = strtok(NULL, ",")) {
        if (!(visible[visible_count] = named(entry, reversed))) break;
        visible_count++;
    }
    return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static CUresult check(CUdevice device) {
    if (visible_count < 0) return CUDA_ERROR_NOT_INITIALIZED;
    return device < 0 || device >= visible_count ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

static CUresult take(Device *device, unsigned long long bytes) {
    if (bytes > device->free_bytes - device->used_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    device->used_bytes += bytes;
    char draft[4096], path[4096];
    snprintf(draft, sizeof draft, "%s/draft-%d", getenv("FAKE_CUDA"), getpid());
    snprintf(path, sizeof path, "%s/processes/%d", getenv("FAKE_CUDA"), getpid());
    FILE *file = fopen(draft, "w");
    fprintf(file, "%s %llu\n", device->name, device->used_bytes);
    fclose(file);
    rename(draft, path);
    return CUDA_SUCCESS;
}

static CUresult open_context(CUcontext *context, CUdevice device) {
    if (check(device)) return check(device);
    *context = visible[device];
    return visible[device]->used_bytes ? CUDA_SUCCESS : take(visible[device], visible[device]->context_bytes);
}

static CUresult parse_uuid(CUuuid *uuid, const char *name) {
    const char *digits = name + strlen("GPU-");
    for (int at = 0; at < 16; at++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", (unsigned char *)&uuid->bytes[at]);
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return check(ordinal);
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    return check(device) ? check(device) : parse_uuid(uuid, visible[device]->card);
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    *pointer = 0x7f0000000000 + current->used_bytes;
    return bytes ? take(current, bytes) : CUDA_ERROR_INVALID_VALUE;
}

#ifdef MINIMAL
CUresult cuCtxCreate_v2(CUcontext *context, unsigned int flags, CUdevice device) {
    CUresult result = open_context(context, device);
    if (!result) current = *context;
    return result;
}
#else
CUresult cuDeviceGetCount(int *count) {
    *count = visible_count;
    return visible_count < 0 ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    return check(device) ? check(device) : parse_uuid(uuid, visible[device]->name);
}

/* As in the real driver, retaining the primary context does not make it current. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return open_context(context, device); }

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(code) case code: *name = #code; return CUDA_SUCCESS;
    switch (error) {
        NAME(CUDA_ERROR_OUT_OF_MEMORY)
        NAME(CUDA_ERROR_NO_DEVICE)
        NAME(CUDA_ERROR_INVALID_CONTEXT)
        NAME(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)
    default:
        *name = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}
#endif
