// Devices, and which of them CUDA_VISIBLE_DEVICES shows.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "driver.h"

// 0000000N-7e57-0000-0000-000000000000 for GPU N; its MIG instance ends in 1.
static CUuuid uuid_of(int physical, bool mig) {
	return {{0, 0, 0, char(physical), 0x7e, 0x57, 0, 0, 0, 0, 0, 0, 0, 0, 0, char(mig)}};
}

static std::string label_of(int physical, bool mig) {
	char text[64];
	snprintf(text, sizeof text, "%s-%08x-7e57-0000-0000-%012x", mig ? "MIG" : "GPU", physical, int(mig));
	return text;
}

// An entry is an index, or a UUID that may be cut short as long as it stays unique.
static std::vector<Gpu> matches(const std::string &entry, int installed) {
	std::vector<Gpu> found;
	for (int physical = 0; physical < installed; physical++) {
		if (entry == std::to_string(physical)) found.push_back({physical, false});
		for (bool mig : {false, true}) {
			if (entry.size() > 4 && label_of(physical, mig).rfind(entry, 0) == 0) found.push_back({physical, mig});
		}
	}
	return found;
}

static CUresult find_gpus(std::vector<Gpu> &gpus) {
	int installed = std::min(setting("TESTCUDA_DEVICES", 4), 64L);
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");
	for (int physical = 0; !visible && physical < installed; physical++) gpus.push_back({physical, false});

	std::istringstream list(visible ? visible : "");
	for (std::string entry; std::getline(list, entry, ',');) {
		std::vector<Gpu> found = matches(entry, installed);
		if (found.size() != 1) break; // a bad entry hides all that follow
		for (const Gpu &gpu : gpus) REQUIRE(gpu.physical != found[0].physical, CUDA_ERROR_INVALID_DEVICE);
		if (found[0].mig) { // a process gets one MIG instance and nothing else
			gpus = found;
			break;
		}
		gpus.push_back(found[0]);
	}
	return gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuInit(unsigned int flags) {
	Lock lock(driver.mutex);
	driver.counts["inits"]++;
	REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
	if (driver.initialised) return CUDA_SUCCESS;

	char function[64];
	int skip, result;
	const char *failure = getenv("TESTCUDA_FAIL");
	if (failure && sscanf(failure, "%63[^:]:%d:%d", function, &skip, &result) == 3) {
		driver.injections[function] = {skip, CUresult(result)};
	}
	if (CUresult injected = inject(__func__)) return injected;

	std::vector<Gpu> gpus;
	if (CUresult refused = find_gpus(gpus)) return refused;
	driver.gpus = gpus;
	driver.initialised = true;
	return CUDA_SUCCESS;
}

#define DEVICE_API(device) \
	API();                 \
	REQUIRE(size_t(device) < driver.gpus.size(), CUDA_ERROR_INVALID_DEVICE)

CUresult cuDeviceGetCount(int *count) {
	API();
	*count = driver.gpus.size();
	return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
	DEVICE_API(ordinal);
	*device = ordinal;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
	DEVICE_API(device);
	snprintf(name, size, "Test GPU%s", driver.gpus[device].mig ? " MIG" : "");
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
	DEVICE_API(device);
	*uuid = uuid_of(driver.gpus[device].physical, false);
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
	DEVICE_API(device);
	*uuid = uuid_of(driver.gpus[device].physical, driver.gpus[device].mig);
	return CUDA_SUCCESS;
}

// Whether device can map the memory of a physical GPU, which it must be able to see.
bool linked(CUdevice device, int physical) {
	if (driver.gpus[device].physical == physical) return true;
	auto is_it = [&](const Gpu &gpu) { return gpu.physical == physical; };
	return !setting("TESTCUDA_NO_PEER", 0) && std::any_of(driver.gpus.begin(), driver.gpus.end(), is_it);
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
	DEVICE_API(std::max(size_t(device), size_t(peer)));
	*can = device != peer && linked(device, driver.gpus[peer].physical);
	return CUDA_SUCCESS;
}
