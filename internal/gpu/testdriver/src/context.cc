// Contexts, each thread's stack of them, and exclusive-process mode.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>

#include "driver.h"

static thread_local std::vector<CUcontext> stack;

CUcontext current_context() { return stack.empty() ? nullptr : stack.back(); }

static CUresult create_context(CUcontext *created, CUdevice device) {
	int fd = -1;
	if (const char *folder = getenv("TESTCUDA_EXCLUSIVE")) {
		std::string path = std::string(folder) + "/gpu" + std::to_string(driver.gpus[device].physical);
		fd = open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
		REQUIRE(fd >= 0, CUDA_ERROR_UNKNOWN);
		if (flock(fd, LOCK_EX | LOCK_NB) != 0) {
			close(fd);
			return CUDA_ERROR_DEVICE_UNAVAILABLE;
		}
	}
	CUcontext context = *created = new CUctx_st; // never freed, so a stale handle is never mistaken for a new one
	context->device = device;
	context->exclusive_fd = fd;
	context->default_queue = start_queue(context, false);
	driver.contexts.insert(context);
	driver.counts["contexts"]++;
	return CUDA_SUCCESS;
}

static void destroy_context(CUcontext context) {
	driver.contexts.erase(context);
	for (auto &queue : context->queues) queue->destroyed = true;
	for (auto at = driver.allocations.begin(); at != driver.allocations.end();) {
		at = at->second->context == context ? driver.allocations.erase(at) : std::next(at);
	}
	if (context->exclusive_fd >= 0) close(context->exclusive_fd);
	driver.progress.notify_all();
}

#define GPU_API(device)                                                      \
	API();                                                                   \
	REQUIRE(size_t(device) < driver.gpus.size(), CUDA_ERROR_INVALID_DEVICE); \
	[[maybe_unused]] Gpu &gpu = driver.gpus[device]

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
	GPU_API(device);
	if (gpu.retained == 0) {
		if (CUresult refused = create_context(&gpu.primary, device)) return refused;
	}
	gpu.retained++;
	*context = gpu.primary;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
	GPU_API(device);
	REQUIRE(gpu.retained > 0, CUDA_ERROR_INVALID_CONTEXT);
	if (--gpu.retained == 0) destroy_context(gpu.primary);
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned int *flags, int *active) {
	GPU_API(device);
	*flags = 0;
	*active = gpu.retained > 0;
	return CUDA_SUCCESS;
}

CUresult cuCtxCreate(CUcontext *context, unsigned int, CUdevice device) {
	GPU_API(device);
	if (CUresult refused = create_context(context, device)) return refused;
	stack.push_back(*context);
	return CUDA_SUCCESS;
}

CUresult cuCtxDestroy(CUcontext context) {
	API();
	REQUIRE(driver.contexts.count(context) && driver.gpus[context->device].primary != context, CUDA_ERROR_INVALID_CONTEXT);
	destroy_context(context);
	if (current_context() == context) stack.pop_back();
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
	API();
	REQUIRE(driver.contexts.count(context), CUDA_ERROR_INVALID_CONTEXT);
	stack.push_back(context);
	return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
	API();
	REQUIRE(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
	if (context) *context = stack.back();
	stack.pop_back();
	return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
	API();
	REQUIRE(!context || driver.contexts.count(context), CUDA_ERROR_INVALID_CONTEXT);
	if (!stack.empty()) stack.pop_back();
	if (context) stack.push_back(context);
	return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
	API();
	*context = current_context();
	return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
	CONTEXT_API();
	*device = context->device;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
	CONTEXT_API();
	*least = 0;
	*greatest = -5;
	return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
	CONTEXT_API();
	synchronise_context(lock, context);
	return context->fault;
}
