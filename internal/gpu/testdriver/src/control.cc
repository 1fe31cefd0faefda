// Settings, injected errors, and the functions through which tests steer and watch the driver.

#include <cstdlib>
#include <cstring>

#include "driver.h"

// Never destroyed, because stream threads may still run while the process exits.
Driver &driver = *new Driver;

long setting(const char *name, long fallback) {
	const char *text = getenv(name);
	return text && *text ? strtol(text, nullptr, 10) : fallback;
}

CUresult inject(const char *function) {
	std::string name(function, strcspn(function, "_")); // without the version
	auto found = driver.injections.find(name);
	if (found == driver.injections.end() || found->second.skip-- > 0) return CUDA_SUCCESS;
	CUresult result = found->second.result;
	driver.injections.erase(found);
	return result;
}

CUresult admit(const char *function, bool needs_context) {
	REQUIRE(driver.initialised, CUDA_ERROR_NOT_INITIALIZED);
	if (needs_context) {
		REQUIRE(current_context(), CUDA_ERROR_INVALID_CONTEXT);
		REQUIRE(driver.contexts.count(current_context()), CUDA_ERROR_CONTEXT_IS_DESTROYED);
		REQUIRE(!current_context()->fault, current_context()->fault);
	}
	static const std::set<std::string> unsafe = {"cuEventQuery", "cuEventSynchronize", "cuStreamQuery", "cuStreamSynchronize", "cuMemAlloc",
	                                             "cuMemFree", "cuMemHostRegister", "cuMemHostUnregister"};
	if (unsafe.count(std::string(function, strcspn(function, "_")))) {
		if (CUresult refused = disturb_captures()) return refused;
	}
	return inject(function);
}

extern "C" void testcudaFail(const char *function, int skip, int result) {
	Lock lock(driver.mutex);
	driver.injections[function] = {skip, CUresult(result)};
}

extern "C" void testcudaFreeze(int frozen) {
	Lock lock(driver.mutex);
	driver.frozen = frozen;
	driver.progress.notify_all();
}

extern "C" void testcudaBlock(int blocked) {
	Lock lock(driver.mutex);
	driver.blocked = blocked;
	driver.progress.notify_all();
}

extern "C" long testcudaCount(const char *name) {
	Lock lock(driver.mutex);
	long retains = 0;
	for (const Gpu &gpu : driver.gpus) retains += gpu.retained;
	driver.counts["retains"] = retains;
	driver.counts["streams"] = driver.streams.size();
	driver.counts["events"] = driver.events.size();
	driver.counts["allocations"] = driver.allocations.size();
	driver.counts["pinned"] = driver.pinned.size();
	for (const char *total : {"inits", "contexts", "syncs", "blocking", "launches", "modules", "copies"}) driver.counts[total] += 0;
	auto found = driver.counts.find(name);
	return found == driver.counts.end() ? -1 : found->second;
}

static const char *error_name(CUresult result) {
	switch (result) {
#define NAME(suffix) \
	case CUDA_ERROR_##suffix: return "CUDA_ERROR_" #suffix;
		NAME(INVALID_VALUE) NAME(OUT_OF_MEMORY) NAME(NOT_INITIALIZED) NAME(DEVICE_UNAVAILABLE)
		NAME(NO_DEVICE) NAME(INVALID_DEVICE) NAME(INVALID_CONTEXT) NAME(MAP_FAILED) NAME(ECC_UNCORRECTABLE)
		NAME(PEER_ACCESS_UNSUPPORTED) NAME(INVALID_PTX) NAME(UNSUPPORTED_PTX_VERSION) NAME(INVALID_HANDLE)
		NAME(NOT_FOUND) NAME(NOT_READY) NAME(ILLEGAL_ADDRESS) NAME(CONTEXT_IS_DESTROYED) NAME(LAUNCH_FAILED)
		NAME(HOST_MEMORY_ALREADY_REGISTERED) NAME(HOST_MEMORY_NOT_REGISTERED) NAME(NOT_SUPPORTED)
		NAME(STREAM_CAPTURE_UNSUPPORTED) NAME(STREAM_CAPTURE_INVALIDATED) NAME(STREAM_CAPTURE_IMPLICIT)
		NAME(SYSTEM_DRIVER_MISMATCH) NAME(UNKNOWN)
	default: return nullptr;
	}
}

CUresult cuGetErrorName(CUresult result, const char **name) {
	*name = error_name(result);
	return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult result, const char **text) {
	*text = error_name(result) ? "from the test driver" : nullptr;
	return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
