/* The driver's virtual-memory calls on host memory, compiled against the real cuda.h.
   Each call checks what the header documents. FAKE_CUDA_FAIL="function code" makes one fail. */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ORDINAL 3
#define DEVICE 77
#define GRAIN (1 << 21)
#define HIGH_BITS 0x5a00000000ULL
#define FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define REQUIRE(condition) \
    if (failure(__func__)) return failure(__func__); \
    if (!(condition)) return CUDA_ERROR_INVALID_VALUE

int handles, reservations, mappings;

static int failure(const char *function) {
    const char *wish = getenv("FAKE_CUDA_FAIL");
    size_t length = strlen(function);
    return wish && !strncmp(wish, function, length) && wish[length] == ' ' ? atoi(wish + length) : 0;
}

static int ours(CUmemLocation location) {
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == ORDINAL;
}

static int sound(const CUmemAllocationProp *given) {
    CUmemAllocationProp plain = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .requestedHandleTypes = FD};
    plain.location = given->location;
    return ours(given->location) && !memcmp(given, &plain, sizeof plain);
}

static int is_handle(CUmemGenericAllocationHandle handle) { return handle >> 32 == HIGH_BITS >> 32; }

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned int flags) {
    REQUIRE(!flags);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE(ordinal == ORDINAL);
    *device = DEVICE;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    REQUIRE(device == DEVICE);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: *value = !failure("descriptors"); break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: *value = failure("sharing") ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : 0; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(
    size_t *grain, const CUmemAllocationProp *properties, CUmemAllocationGranularity_flags option) {
    REQUIRE(sound(properties) && option == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    *grain = GRAIN;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(
    CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
    unsigned long long flags) {
    REQUIRE(size && size % GRAIN == 0 && sound(properties) && !flags);
    int descriptor = memfd_create("fake-gpu", MFD_CLOEXEC);
    *handle = HIGH_BITS | descriptor;
    handles++;
    return ftruncate(descriptor, size) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    REQUIRE(is_handle(handle) && !close((int)handle));
    handles--;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(
    void *shareable, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
    unsigned long long flags) {
    REQUIRE(is_handle(handle) && type == FD && !flags);
    *(int *)shareable = dup((int)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(
    CUmemGenericAllocationHandle *handle, void *shareable, CUmemAllocationHandleType type) {
    REQUIRE(type == FD && fcntl((int)(uintptr_t)shareable, F_GETFD) >= 0);
    *handle = HIGH_BITS | dup((int)(uintptr_t)shareable);
    handles++;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(
    CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr fixed, unsigned long long flags) {
    REQUIRE(!(alignment & (alignment - 1)) && !fixed && !flags);
    uintptr_t space = (uintptr_t)mmap(0, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *address = alignment ? (space + alignment - 1) / alignment * alignment : space;
    reservations++;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    REQUIRE(!munmap((void *)address, size));
    reservations--;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(
    CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
    unsigned long long flags) {
    REQUIRE(address % GRAIN == 0 && !offset && !flags && is_handle(handle));
    REQUIRE((size_t)lseek((int)handle, 0, SEEK_END) == size);
    REQUIRE(mmap((void *)address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, (int)handle, 0) != MAP_FAILED);
    mappings++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    REQUIRE(mmap((void *)address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
    mappings--;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    REQUIRE(count == 1 && ours(access->location) && size % GRAIN == 0);
    int protection = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? PROT_READ | PROT_WRITE
                   : access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ ? PROT_READ : PROT_NONE;
    REQUIRE(!mprotect((void *)address, size, protection));
    return CUDA_SUCCESS;
}
