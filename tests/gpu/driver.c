/* Stands in for libcuda.so.1 and libnvidia-ml.so.1: the calls that leakguard makes, no more. */
#include <stdio.h>

enum { SUCCESS, UNINITIALIZED, NOT_INITIALIZED = 3, NO_PERMISSION, INSUFFICIENT_SIZE = 7 };

typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned instance, compute_instance; } Process;
typedef struct { bytes total, free, used; } Memory;
typedef struct { unsigned count; Process items[4]; } List;
typedef struct { bytes total, free; unsigned mig; List compute, graphics; } Device;

Device devices[2];
unsigned device_count, nvml_users, listings;
static int cuda_started;

int cuInit(unsigned flags) { cuda_started = 1; return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 1; return cuda_started ? SUCCESS : NOT_INITIALIZED; }

int nvmlInitWithFlags(unsigned flags) { nvml_users++; return SUCCESS; }
int nvmlShutdown(void) { nvml_users--; return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    listings++;
    *count = device_count;
    return nvml_users ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    *device = &devices[index];
    return SUCCESS;
}

int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%d", (int)(device - devices));
    return SUCCESS;
}

int nvmlDeviceGetMigMode(Device *device, unsigned *now, unsigned *pending) {
    *now = *pending = device->mig;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    *memory = (Memory){device->total, device->free, device->total - device->free};
    return SUCCESS;
}

static int copy(Device *device, List *list, unsigned *count, Process *into) {
    if (device->mig) return NO_PERMISSION;
    unsigned room = *count;
    *count = list->count;
    if (room < list->count) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < list->count; i++) into[i] = list->items[i];
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *into) {
    return copy(device, &device->compute, count, into);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *device, unsigned *count, Process *into) {
    return copy(device, &device->graphics, count, into);
}

/* For the tests. */
void set_device(unsigned index, bytes total, bytes free, unsigned mig) {
    devices[index] = (Device){total, free, mig};
    device_count = index + 1;
}

void add_process(unsigned index, int graphics, unsigned pid, bytes used) {
    List *list = graphics ? &devices[index].graphics : &devices[index].compute;
    list->items[list->count++] = (Process){pid, used};
}

void allocate(bytes size) {
    devices[0].compute.items[0].used += size;
    devices[0].free -= size;
}
