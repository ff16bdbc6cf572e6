/* GPU instances and compute instances. nvml.c includes this file.
 *
 * They are kept in "STATE.mig", which nvml.py also edits: the last handle given out, and then a line for
 * each instance. A writer holds "STATE.lock" and replaces the file whole, so a reader needs no lock.
 * A compute instance's handle is also that of its MIG device.
 */
enum { MAX_PARTS = 512, GPU_PROFILES = 17, COMPUTE_PROFILES = 8, FIRST_HANDLE = 1000, PROCESSORS_A_SLICE = 14 };

/* `parent` is 0 for a GPU instance. A compute instance has its parent's `start`. */
typedef struct { device_t handle, card, parent; unsigned id, profile, start; char uuid[48]; } part_t;
typedef struct { unsigned id, slices, most, mib, size, legal_starts; char name[32]; } profile_t;
typedef struct { unsigned start, size; } placement_t;
typedef struct { device_t card; unsigned id, profile; placement_t placement; } gpu_instance_t;
typedef struct { unsigned id, p2p, slices, most, processors, engines[5]; u64 mib; } gpu_profile_t;
typedef struct {
    unsigned version, id, p2p, slices, most, processors, engines[5];
    u64 mib;
    char name[96];
} gpu_profile_v2_t;
typedef struct { unsigned id, slices, most, processors, engines[5]; } compute_profile_t;
typedef struct { unsigned version; compute_profile_t facts; char name[96]; } compute_profile_v2_t;

/* By a compute profile's index, which is also its id. 0 is one that no card here has. */
static const unsigned COMPUTE_SLICES[COMPUTE_PROFILES] = {1, 2, 3, 4, 7, 0, 0, 1};
/* Only a 1g with double memory has this second profile of one slice, which has more processors. */
enum { LARGER_ONE_SLICE = 7, LARGER_PROCESSORS = 30 };

static part_t parts[MAX_PARTS];
static unsigned part_count;
static device_t last_handle;

#define EACH(part) for (part_t *part = parts; part < parts + part_count; part++)

static part_t *part_of(device_t handle) {
    EACH(part) if (part->handle == handle) return part;
    return NULL;
}

static int profile_at(device_t card, unsigned index, profile_t *out) {
    const char *value = find(card, numbered("profile", index));
    return value && sscanf(value, "%u %u %u %u %u %u %31s", &out->id, &out->slices, &out->most, &out->mib,
                           &out->size, &out->legal_starts, out->name) == 7;
}

static int profile_by_id(device_t card, unsigned id, profile_t *out) {
    for (unsigned index = 0; index < GPU_PROFILES; index++)
        if (profile_at(card, index, out) && out->id == id) return 1;
    return 0;
}

static profile_t profile_of(const part_t *gpu_instance) {
    profile_t profile = {0};
    profile_by_id(gpu_instance->card, gpu_instance->profile, &profile);
    return profile;
}

static void compute_name(const profile_t *parent, unsigned id, char *out, unsigned room) {
    if (COMPUTE_SLICES[id] == parent->slices) snprintf(out, room, "MIG %s", parent->name);
    else snprintf(out, room, "MIG %uc.%s", COMPUTE_SLICES[id], parent->name);
}

/* Adds a MIG device's lines to the state, so that the calls for any device serve it. */
static void describe(const part_t *part) {
    const part_t *parent = part_of(part->parent);
    profile_t profile = profile_of(parent);
    char model[96] = "", name[64];
    text(part->card, "model", model, sizeof model);
    compute_name(&profile, part->profile, name, sizeof name);
    size_t used = strlen(state);
    device_t d = part->handle;
    snprintf(state + used, sizeof state - used,
             "%lu uuid %s\n%lu model %s %s\n%lu total %llu\n%lu card %lu\n%lu gpu_instance %u\n%lu slot%u %lu\n",
             d, part->uuid, d, model, name, d, (u64)profile.mib << 20, d, part->card, d, parent->id,
             part->card, part->start + part->id, d);
}

static void load_parts(void) {
    part_count = 0;
    last_handle = FIRST_HANDLE;
    FILE *file = fopen(beside("mig"), "r");
    if (!file) return;
    if (fscanf(file, "%lu", &last_handle) == 1) {
        for (part_t *p = parts; part_count < MAX_PARTS; p++, part_count++)
            if (fscanf(file, "%lu %lu %lu %u %u %u %47s", &p->handle, &p->card, &p->parent, &p->id,
                       &p->profile, &p->start, p->uuid) != 7) break;
    }
    fclose(file);
    EACH(part) if (part->parent) describe(part);
}

static int save_parts(void) {
    char draft[PATH_MAX];
    FILE *file = fopen(strcpy(draft, beside("mig.new")), "w");
    if (!file) return UNKNOWN;
    fprintf(file, "%lu\n", last_handle);
    EACH(p) fprintf(file, "%lu %lu %lu %u %u %u %s\n", p->handle, p->card, p->parent, p->id, p->profile,
                    p->start, p->uuid);
    return fclose(file) || rename(draft, beside("mig")) ? UNKNOWN : SUCCESS;
}

static void unlock(int *lock) { close(*lock); }

/* Holds the lock until the function returns, and reads what was written before it was had. */
#define LOCK() \
    __attribute__((cleanup(unlock))) int lock = open(beside("lock"), O_RDONLY | O_CREAT | O_CLOEXEC, 0666); \
    if (flock(lock, LOCK_EX)) return UNKNOWN; \
    load()

static int privilege(device_t card) {
    if (!number(card, "mig_mode")) return NOT_SUPPORTED;
    return number(card, "privileged") ? SUCCESS : NO_PERMISSION;
}

/* An instance suffers the faults of its card. */
static int enter_part(device_t handle, int compute, const char *function, part_t *out) {
    if (!opened) return UNINITIALIZED;
    load();
    const part_t *part = part_of(handle);
    if (!part || (part->parent != 0) != compute) return INVALID_ARGUMENT;
    *out = *part;
    return enter(out->card, function);
}

#define ENTER_GPU_INSTANCE(handle, part) part_t part; TRY(enter_part(handle, 0, __func__, &part))

static int id_taken(const part_t *new) {
    EACH(part) if (part->card == new->card && part->parent == new->parent && part->id == new->id) return 1;
    return 0;
}

/* Ids are reused, as the driver's are. Handles are not, so a stale one is always refused. */
static int add(part_t new, device_t *out) {
    if (part_count == MAX_PARTS) return INSUFFICIENT_RESOURCES;
    while (id_taken(&new)) new.id++;
    *out = new.handle = ++last_handle;
    parts[part_count++] = new;
    return save_parts();
}

static int destroy(const part_t *doomed) {
    TRY(privilege(doomed->card));
    LOCK();
    part_t *part = part_of(doomed->handle);
    if (!part) return INVALID_ARGUMENT;
    if (list(part->handle, "compute")) return IN_USE;
    EACH(child) if (child->parent == part->handle) return IN_USE;
    *part = parts[--part_count];
    return save_parts();
}

static int collect(device_t card, device_t parent, unsigned profile, device_t *out, unsigned *count) {
    if (!out || !count) return INVALID_ARGUMENT;
    *count = 0;
    EACH(part)
        if (part->card == card && part->parent == parent && part->profile == profile) out[(*count)++] = part->handle;
    return SUCCESS;
}

/* GPU instances */

static int gpu_profile(device_t d, unsigned index, profile_t *out) {
    if (index >= GPU_PROFILES) return INVALID_ARGUMENT;
    return number(d, "mig_mode") && profile_at(d, index, out) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetGpuInstanceProfileInfo(device_t d, unsigned index, gpu_profile_t *out) {
    ENTER(d);
    profile_t p;
    TRY(gpu_profile(d, index, &p));
    *out = (gpu_profile_t){p.id, 0, p.slices, p.most, p.slices * PROCESSORS_A_SLICE, {p.slices}, p.mib};
    return SUCCESS;
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(device_t d, unsigned id, placement_t *out, unsigned *count) {
    ENTER(d);
    TRY(privilege(d));
    profile_t profile;
    if (!count || !profile_by_id(d, id, &profile)) return INVALID_ARGUMENT;
    *count = 0;
    for (unsigned start = 0; profile.legal_starts >> start; start++) {
        if (!(profile.legal_starts >> start & 1)) continue;
        if (out) out[*count] = (placement_t){start, profile.size};
        ++*count;
    }
    return SUCCESS;
}

int nvmlDeviceGetGpuInstances(device_t d, unsigned id, device_t *out, unsigned *count) {
    ENTER(d);
    TRY(privilege(d));
    profile_t profile;
    return profile_by_id(d, id, &profile) ? collect(d, 0, id, out, count) : INVALID_ARGUMENT;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(device_t d, unsigned id, const placement_t *at, device_t *out) {
    ENTER(d);
    TRY(privilege(d));
    profile_t profile;
    if (!at || !profile_by_id(d, id, &profile)) return INVALID_ARGUMENT;
    if (at->size != profile.size || at->start > 7 || !(profile.legal_starts >> at->start & 1))
        return INVALID_ARGUMENT;
    LOCK();
    unsigned alike = 0;
    EACH(other) {
        if (other->card != d || other->parent) continue;
        if (other->start < at->start + at->size && at->start < other->start + profile_of(other).size)
            return INSUFFICIENT_RESOURCES;
        alike += other->profile == id;
    }
    if (alike >= profile.most) return INSUFFICIENT_RESOURCES;
    return add((part_t){0, d, 0, 1, id, at->start, "-"}, out);
}

int nvmlGpuInstanceGetInfo(device_t handle, gpu_instance_t *out) {
    ENTER_GPU_INSTANCE(handle, part);
    *out = (gpu_instance_t){part.card, part.id, part.profile, {part.start, profile_of(&part).size}};
    return SUCCESS;
}

int nvmlGpuInstanceDestroy(device_t handle) { ENTER_GPU_INSTANCE(handle, part); return destroy(&part); }
int nvmlDeviceGetGpuInstanceId(device_t d, unsigned *out) { ENTER(d); return reading(d, "gpu_instance", out); }

/* Compute instances */

static int compute_profile(const part_t *parent, unsigned index, unsigned engine, compute_profile_t *out) {
    if (index >= COMPUTE_PROFILES || engine) return INVALID_ARGUMENT;
    unsigned slices = COMPUTE_SLICES[index], room = profile_of(parent).slices;
    if (!slices || slices > room) return NOT_SUPPORTED;
    if (index == LARGER_ONE_SLICE && (room != 1 || profile_of(parent).size != 2)) return NOT_SUPPORTED;
    unsigned processors = index == LARGER_ONE_SLICE ? LARGER_PROCESSORS : slices * PROCESSORS_A_SLICE;
    *out = (compute_profile_t){index, slices, room / slices, processors, {room}};
    return SUCCESS;
}

int nvmlGpuInstanceGetComputeInstanceProfileInfo(device_t handle, unsigned index, unsigned engine,
                                                 compute_profile_t *out) {
    ENTER_GPU_INSTANCE(handle, parent);
    return compute_profile(&parent, index, engine, out);
}

int nvmlGpuInstanceGetComputeInstances(device_t handle, unsigned id, device_t *out, unsigned *count) {
    ENTER_GPU_INSTANCE(handle, parent);
    TRY(privilege(parent.card));
    compute_profile_t profile;
    TRY(compute_profile(&parent, id, 0, &profile));
    return collect(parent.card, handle, id, out, count);
}

int nvmlGpuInstanceCreateComputeInstance(device_t handle, unsigned id, device_t *out) {
    ENTER_GPU_INSTANCE(handle, parent);
    TRY(privilege(parent.card));
    compute_profile_t profile;
    TRY(compute_profile(&parent, id, 0, &profile));
    LOCK();
    if (!part_of(handle)) return INVALID_ARGUMENT;
    unsigned slices = profile.slices;
    EACH(other) if (other->parent == handle) slices += COMPUTE_SLICES[other->profile];
    if (slices > profile_of(&parent).slices) return INSUFFICIENT_RESOURCES;
    unsigned short r[8];
    if (getentropy(r, sizeof r)) return UNKNOWN;
    part_t new = {0, parent.card, handle, 0, id, parent.start, ""};
    snprintf(new.uuid, sizeof new.uuid, "MIG-%04x%04x-%04x-%04x-%04x-%04x%04x%04x", r[0], r[1], r[2], r[3], r[4],
             r[5], r[6], r[7]);
    return add(new, out);
}

int nvmlComputeInstanceDestroy(device_t handle) {
    part_t part;
    TRY(enter_part(handle, 1, __func__, &part));
    return destroy(&part);
}

#ifndef OLD_DRIVER

int nvmlDeviceGetGpuInstanceProfileInfoV(device_t d, unsigned index, gpu_profile_v2_t *out) {
    ENTER(d);
    if (out->version != VERSION_2(out)) return ARGUMENT_VERSION_MISMATCH;
    profile_t p;
    TRY(gpu_profile(d, index, &p));
    *out = (gpu_profile_v2_t){
        out->version, p.id, 0, p.slices, p.most, p.slices * PROCESSORS_A_SLICE, {p.slices}, p.mib, ""};
    snprintf(out->name, sizeof out->name, "MIG %s", p.name);
    return SUCCESS;
}

int nvmlGpuInstanceGetComputeInstanceProfileInfoV(device_t handle, unsigned index, unsigned engine,
                                                  compute_profile_v2_t *out) {
    ENTER_GPU_INSTANCE(handle, parent);
    if (out->version != VERSION_2(out)) return ARGUMENT_VERSION_MISMATCH;
    TRY(compute_profile(&parent, index, engine, &out->facts));
    profile_t profile = profile_of(&parent);
    compute_name(&profile, index, out->name, sizeof out->name);
    return SUCCESS;
}

#endif
