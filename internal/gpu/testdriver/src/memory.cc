// Device memory, its sharing between processes, and pinned host memory.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "driver.h"

// An unmapped stretch after every allocation, so that a range past its end lies in no other.
static const size_t guard = 64 << 10;

Allocation::~Allocation() {
	munmap(address, size + guard);
	munmap(bytes, size);
	close(fd);
}

// Takes over fd, and returns null if it cannot be mapped.
static Allocation *map_allocation(CUcontext context, int fd, size_t size) {
	char *address = (char *)mmap(nullptr, size + guard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	char *bytes = (char *)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	std::shared_ptr<Allocation> allocation(new Allocation{address, bytes, size, fd, context, false, 0, ""});
	if (address == MAP_FAILED || bytes == MAP_FAILED) return nullptr;
	driver.allocations[CUdeviceptr(address)] = allocation;
	return allocation.get();
}

static Allocation *fresh_allocation(CUcontext context, size_t size) {
	int fd = size <= 16ul << 30 ? memfd_create("testcuda", MFD_CLOEXEC) : -1;
	if (fd >= 0 && ftruncate(fd, size) != 0) {
		close(fd);
		return nullptr;
	}
	Allocation *allocation = fd >= 0 ? map_allocation(context, fd, size) : nullptr;
	if (allocation) memset(allocation->bytes, 0xA5, std::min(size, 32ul << 20)); // a GPU does not clear it either
	return allocation;
}

static std::shared_ptr<Allocation> allocation_at(CUdeviceptr p) {
	auto after = driver.allocations.upper_bound(p);
	if (after == driver.allocations.begin()) return nullptr;
	auto &[start, allocation] = *std::prev(after);
	return p - start < allocation->size ? allocation : nullptr;
}

std::shared_ptr<char> device_bytes(CUcontext context, CUdeviceptr p, size_t size) {
	auto allocation = allocation_at(p);
	if (!allocation) return nullptr;
	size_t offset = p - CUdeviceptr(allocation->address);
	bool usable = allocation->pooled ? allocation->context->device == context->device : allocation->context == context;
	if (!usable || size > allocation->size - offset) return nullptr;
	return {allocation, allocation->bytes + offset};
}

static CUresult allocate(CUcontext context, CUdeviceptr *p, size_t size, bool pooled) {
	REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
	Allocation *allocation = fresh_allocation(context, size);
	REQUIRE(allocation, CUDA_ERROR_OUT_OF_MEMORY);
	allocation->pooled = pooled;
	*p = CUdeviceptr(allocation->address);
	return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *p, size_t size) {
	CONTEXT_API();
	return allocate(context, p, size, false);
}

CUresult cuMemAllocAsync(CUdeviceptr *p, size_t size, CUstream) {
	CONTEXT_API();
	return allocate(context, p, size, true);
}

CUresult cuMemFree(CUdeviceptr p) {
	CONTEXT_API();
	REQUIRE(driver.allocations.count(p) && !driver.allocations[p]->imported, CUDA_ERROR_INVALID_VALUE);
	synchronise_context(lock, context);
	driver.allocations.erase(p);
	return CUDA_SUCCESS;
}

// How many bytes from p on are in the pinned range that holds p.
static size_t pinned_from(const char *p) {
	auto after = driver.pinned.upper_bound(p);
	if (after == driver.pinned.begin()) return 0;
	auto [start, size] = *std::prev(after);
	return p < start + size ? start + size - p : 0;
}

static bool touches_pinned(const char *p, size_t size) {
	auto next = driver.pinned.lower_bound(p);
	return pinned_from(p) || (next != driver.pinned.end() && next->first < p + size);
}

CUresult cuMemHostRegister(void *host, size_t size, unsigned int) {
	CONTEXT_API();
	REQUIRE(host && size, CUDA_ERROR_INVALID_VALUE);
	REQUIRE(!touches_pinned((char *)host, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
	driver.pinned[(char *)host] = size;
	return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *host) {
	CONTEXT_API();
	REQUIRE(driver.pinned.erase((char *)host), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
	synchronise_context(lock, context);
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute *asked, void **answers, CUdeviceptr p) {
	API();
	auto allocation = allocation_at(p);
	bool pinned = pinned_from((const char *)p);
	for (unsigned int i = 0; i < count; i++) {
		switch (asked[i]) {
		case CU_POINTER_ATTRIBUTE_CONTEXT:
			*(CUcontext *)answers[i] = allocation && !allocation->pooled ? allocation->context : nullptr;
			break;
		case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
			*(unsigned int *)answers[i] = allocation ? CU_MEMORYTYPE_DEVICE : pinned ? CU_MEMORYTYPE_HOST : 0;
			break;
		case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned int *)answers[i] = 0; break;
		case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
			*(int *)answers[i] = allocation ? allocation->context->device : pinned ? 0 : CU_DEVICE_INVALID;
			break;
		default: return CUDA_ERROR_NOT_SUPPORTED;
		}
	}
	return CUDA_SUCCESS;
}

// One end of a copy. Bytes are null if the range is invalid.
struct End {
	std::shared_ptr<char> bytes;
	bool pageable;
};

static End device_end(CUdeviceptr p, size_t size) { return {device_bytes(current_context(), p, size), false}; }

static End host_end(const void *host, size_t size) {
	char *p = (char *)host;
	bool pinned = pinned_from(p) >= size;
	if (allocation_at(CUdeviceptr(p)) || (!pinned && touches_pinned(p, size))) return {};
	return {{p, [](char *) {}}, !pinned};
}

// As on a GPU, a copy to or from pageable memory blocks.
static CUresult copy(Lock &lock, End dst, End src, size_t size, CUstream stream, bool blocks) {
	auto queue = queue_of(stream);
	REQUIRE(queue, CUDA_ERROR_INVALID_HANDLE);
	if (size == 0) return CUDA_SUCCESS;
	REQUIRE(dst.bytes && src.bytes, CUDA_ERROR_INVALID_VALUE);
	driver.counts["copies"]++;
	Point done = enqueue_work(queue, [=] {
		memmove(dst.bytes.get(), src.bytes.get(), size);
		return CUDA_SUCCESS;
	});
	if (blocks || dst.pageable || src.pageable) {
		driver.counts["blocking"]++;
		wait_for(lock, done);
	}
	return queue->context->fault;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void *src, size_t size, CUstream stream) {
	CONTEXT_API();
	return copy(lock, device_end(dst, size), host_end(src, size), size, stream, false);
}

CUresult cuMemcpyDtoHAsync(void *dst, CUdeviceptr src, size_t size, CUstream stream) {
	CONTEXT_API();
	return copy(lock, host_end(dst, size), device_end(src, size), size, stream, false);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
	CONTEXT_API();
	return copy(lock, device_end(dst, size), device_end(src, size), size, stream, false);
}

CUresult cuMemcpyHtoD(CUdeviceptr dst, const void *src, size_t size) {
	CONTEXT_API();
	return copy(lock, device_end(dst, size), host_end(src, size), size, nullptr, true);
}

CUresult cuMemcpyDtoH(void *dst, CUdeviceptr src, size_t size) {
	CONTEXT_API();
	return copy(lock, host_end(dst, size), device_end(src, size), size, nullptr, true);
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t size, CUstream stream) {
	CONTEXT_API();
	auto queue = queue_of(stream);
	auto bytes = device_bytes(context, dst, size);
	REQUIRE(queue, CUDA_ERROR_INVALID_HANDLE);
	REQUIRE(bytes, CUDA_ERROR_INVALID_VALUE);
	enqueue_work(queue, [=] {
		memset(bytes.get(), value, size);
		return CUDA_SUCCESS;
	});
	return CUDA_SUCCESS;
}

// What an IPC handle holds. The inode tells a freed buffer from the next one with its descriptor.
struct Shared {
	long pid, fd, physical;
	ino_t inode;
};

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr p) {
	CONTEXT_API();
	auto allocation = allocation_at(p);
	struct stat file;
	REQUIRE(allocation && !allocation->pooled && !allocation->imported, CUDA_ERROR_INVALID_VALUE);
	REQUIRE(fstat(allocation->fd, &file) == 0, CUDA_ERROR_UNKNOWN);
	Shared shared{getpid(), allocation->fd, driver.gpus[allocation->context->device].physical, file.st_ino};
	*handle = {};
	memcpy(handle, &shared, sizeof shared);
	return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *p, CUipcMemHandle handle, unsigned int flags) {
	CONTEXT_API();
	Shared shared;
	memcpy(&shared, &handle, sizeof shared);
	std::string key(handle.reserved, sizeof handle.reserved);
	REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && shared.pid > 0, CUDA_ERROR_INVALID_VALUE);
	REQUIRE(shared.pid != getpid(), CUDA_ERROR_INVALID_CONTEXT);
	REQUIRE(linked(context->device, shared.physical), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
	for (auto &[address, open] : driver.allocations) {
		if (open->context == context && open->ipc_handle == key) {
			open->imported++;
			*p = address;
			return CUDA_SUCCESS;
		}
	}

	std::string path = "/proc/" + std::to_string(shared.pid) + "/fd/" + std::to_string(shared.fd);
	struct stat file;
	REQUIRE(stat(path.c_str(), &file) == 0 && file.st_ino == shared.inode, CUDA_ERROR_INVALID_HANDLE);
	Allocation *allocation = setting("TESTCUDA_BROKEN_PEER", 0)
	                             ? fresh_allocation(context, file.st_size)
	                             : map_allocation(context, open(path.c_str(), O_RDWR | O_CLOEXEC), file.st_size);
	REQUIRE(allocation, CUDA_ERROR_MAP_FAILED);
	allocation->imported = 1;
	allocation->ipc_handle = key;
	*p = CUdeviceptr(allocation->address);
	return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr p) {
	CONTEXT_API();
	REQUIRE(driver.allocations.count(p) && driver.allocations[p]->imported, CUDA_ERROR_INVALID_VALUE);
	if (--driver.allocations[p]->imported == 0) {
		driver.allocations.erase(p);
		synchronise_context(lock, context);
	}
	return CUDA_SUCCESS;
}
