// Runs the product's own kernel source on the host, one GPU thread after another.

#include <cstring>

#include "driver.h"

struct Dimension { unsigned int x; };
static thread_local Dimension gridDim, blockDim, blockIdx, threadIdx;

// A kernel's arguments are (dst, a, b, count, op, divisor).
struct Kernel {
	size_t element_size[3];
	std::function<void(char *const *buffers, const unsigned long long *scalars)> run;
};

struct CUfunc_st {
	CUcontext context;
	const Kernel *kernel;
};

struct CUmod_st {
	CUcontext context;
	std::string ptx;
	std::deque<CUfunc_st> functions;
};

static auto &kernels = *new std::map<std::string, Kernel>;

template <class Out, class A, class B, class... Scalars>
static bool announce(const char *name, void (*kernel)(Out *, const A *, const B *, Scalars...)) {
	static_assert(((sizeof(Scalars) == 8) && ...), "cu passes 8 bytes for each argument");
	kernels[name] = {{sizeof(Out), sizeof(A), sizeof(B)}, [=](char *const *p, const unsigned long long *s) {
		                 kernel((Out *)p[0], (const A *)p[1], (const B *)p[2], s[0], s[1], s[2]);
	                 }};
	return true;
}

#define __global__
#define __device__
#define __forceinline__ inline
#define ANNOUNCE(name) static bool announced_##name = announce(#name, name);
#include "../../kernels/fold.cu"

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
	CONTEXT_API();
	REQUIRE(strstr((const char *)image, "\n.address_size 64\n"), CUDA_ERROR_INVALID_PTX);
	synchronise_context(lock, context);
	*module = new CUmod_st{context, (const char *)image, {}};
	driver.counts["modules"]++;
	return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
	CONTEXT_API();
	REQUIRE(module && module->context == context, CUDA_ERROR_INVALID_HANDLE);
	synchronise_context(lock, context);
	delete module;
	driver.counts["modules"]--;
	return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
	CONTEXT_API();
	bool in_ptx = module->ptx.find(".entry " + std::string(name) + "(") != std::string::npos;
	REQUIRE(in_ptx && kernels.count(name), CUDA_ERROR_NOT_FOUND);
	*function = &module->functions.emplace_back(CUfunc_st{module->context, &kernels[name]});
	return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned int blocks, unsigned int gridY, unsigned int gridZ,
                        unsigned int threads, unsigned int blockY, unsigned int blockZ, unsigned int, CUstream stream,
                        void **arguments, void **) {
	CONTEXT_API();
	auto queue = queue_of(stream);
	REQUIRE(queue && queue->context == context && function && function->context == context, CUDA_ERROR_INVALID_HANDLE);
	REQUIRE(blocks > 0 && threads > 0 && threads <= 1024, CUDA_ERROR_INVALID_VALUE);
	REQUIRE(gridY == 1 && gridZ == 1 && blockY == 1 && blockZ == 1, CUDA_ERROR_NOT_SUPPORTED);

	const Kernel *kernel = function->kernel;
	u64 values[6];
	for (int i = 0; i < 6; i++) memcpy(&values[i], arguments[i], 8);
	std::shared_ptr<char> buffers[3];
	bool legal = true;
	for (int i = 0; i < 3; i++) {
		buffers[i] = device_bytes(context, values[i], values[3] * kernel->element_size[i]);
		legal &= buffers[i] || (i == 2 && values[i] == 0);
	}

	driver.counts["launches"]++;
	enqueue_work(queue, [=] {
		REQUIRE(legal, CUDA_ERROR_ILLEGAL_ADDRESS); // a GPU finds out only when the kernel runs
		char *bytes[] = {buffers[0].get(), buffers[1].get(), buffers[2].get()};
		gridDim.x = blocks;
		blockDim.x = threads;
		for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
			for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel->run(bytes, values + 3);
		}
		return CUDA_SUCCESS;
	});
	return CUDA_SUCCESS;
}
