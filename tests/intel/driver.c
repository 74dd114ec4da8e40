/* Wraps Intel's Level Zero driver, to watch it and to stage what the simulator cannot do.
 *
 * It is linked against the driver, so the loader finds there every table that is not defined here.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_READY = 1, DEVICE_LOST = 0x70000001, SYSTEM_MEMORY = 0x20037, USE_HOST_PTR = 1 << 30 };

/* How a lost device shows: 1 in every call, 2 only in a wait, 3 only in a wait that lasts. */
int lost;
int mapped_by_extension;
char build_flags[1024];

typedef struct { uint32_t type; const void *next; uint32_t flags; } HostRequest;
typedef struct { uint32_t type; const void *next; void *pages; uint64_t size; } Pages;
typedef struct { char name[256]; uint32_t version; } Extension;
typedef struct {
    uint32_t type; const void *next; uint32_t format; size_t size; const void *code;
    const char *flags;
} Module;

static int (*real_wait)(void *, uint64_t), (*real_query)(void *), (*real_free)(void *, void *);
static int (*real_allocate)(void *, const HostRequest *, size_t, size_t, void **);
static int (*real_extensions)(void *, uint32_t *, Extension *);
static int (*real_build)(void *, void *, const Module *, void *, void *);
static void *last_mapped, *kept;

static int staged(const char *what) {
    const char *stage = getenv("STAGE");
    return stage && !strcmp(stage, what);
}

static int wait_for(void *event, uint64_t nanoseconds) {
    if (lost == 3 && nanoseconds < 500000000) return NOT_READY;
    return lost ? DEVICE_LOST : real_wait(event, nanoseconds);
}

static int query(void *event) {
    return lost == 1 ? DEVICE_LOST : lost == 3 ? NOT_READY : real_query(event);
}

static int extensions(void *driver, uint32_t *count, Extension *list) {
    int result = real_extensions(driver, count, list);
    if (list && staged("extension"))
        strcpy(list[*count - 1].name, "ZE_extension_external_memmap_sysmem");
    return result;
}

static int allocate(void *context, const HostRequest *given, size_t size, size_t to, void **result) {
    HostRequest request = *given;
    const Pages *pages = request.next;
    if (staged("extension") && pages && pages->type == SYSTEM_MEMORY && pages->size == size) {
        request = (HostRequest){request.type, NULL, USE_HOST_PTR};
        *result = pages->pages;
        mapped_by_extension++;
    }
    if (staged("ignoring")) request.flags &= ~USE_HOST_PTR;
    if (request.flags & USE_HOST_PTR) {
        if (kept) {
            *result = kept;
            return 0;
        }
        last_mapped = *result;
    }
    return real_allocate(context, &request, size, to, result);
}

static int release(void *context, void *pointer) {
    if (!staged("caching") || pointer != last_mapped) return real_free(context, pointer);
    kept = pointer;
    return 0;
}

static int build(void *context, void *device, const Module *module, void *result, void *log) {
    snprintf(build_flags, sizeof build_flags, "%s", module->flags ? module->flags : "");
    return real_build(context, device, module, result, log);
}

static int fill(const char *name, int version, void **table) {
    int (*real)(int, void **) = dlsym(dlopen("libze_intel_gpu.so.1", RTLD_NOW), name);
    return real(version, table);
}

#define WRAP(slot, real, ours) (*(void **)&real = table[slot], table[slot] = ours)
#define TABLE(name, wraps) \
    int name(int version, void **table) { \
        int result = fill(#name, version, table); \
        if (!result) wraps; \
        return result; \
    }

TABLE(zeGetEventProcAddrTable, (WRAP(3, real_wait, wait_for), WRAP(4, real_query, query)))
TABLE(zeGetMemProcAddrTable, (WRAP(2, real_allocate, allocate), WRAP(3, real_free, release)))
TABLE(zeGetDriverProcAddrTable, WRAP(4, real_extensions, extensions))
TABLE(zeGetModuleProcAddrTable, WRAP(0, real_build, build))
