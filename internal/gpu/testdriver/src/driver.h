// The state of the test driver. One lock guards all of it; streams drop the lock while they work.

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

using Lock = std::unique_lock<std::mutex>;

// A stream's thread and its queue. Events keep it alive after the stream is destroyed.
struct Queue {
	CUcontext context;
	bool blocking; // synchronises with the default stream
	bool destroyed = false, capturing = false;
	bool global = false, broken = false; // of its capture
	std::deque<std::function<void(Lock &)>> tasks;
	unsigned long queued = 0, finished = 0;
};

// A position in a queue. With no queue it has always passed.
struct Point {
	std::shared_ptr<Queue> queue;
	unsigned long position = 0;
	bool passed() const { return !queue || queue->finished >= position; }
};

struct Gpu {
	int physical;
	bool mig;
	CUcontext primary = nullptr;
	int retained = 0;
};

struct CUctx_st {
	CUdevice device;
	int exclusive_fd = -1;
	CUresult fault = CUDA_SUCCESS; // sticky, as on a GPU
	std::shared_ptr<Queue> default_queue;
	std::set<std::shared_ptr<Queue>> queues;
};

struct CUstream_st { std::shared_ptr<Queue> queue; };
struct CUevent_st { CUcontext context; Point point; };

// Device memory: the address that callers see faults, and the bytes are in a second mapping.
struct Allocation {
	char *address, *bytes;
	size_t size;
	int fd;
	CUcontext context;
	bool pooled = false;
	int imported = 0; // times opened
	std::string ipc_handle;
	~Allocation();
};

struct Injection { int skip; CUresult result; };

struct Driver {
	std::mutex mutex;
	std::condition_variable progress;
	bool initialised = false, frozen = false, blocked = false;
	std::vector<Gpu> gpus; // the visible ones
	std::set<CUcontext> contexts;
	std::set<CUstream> streams;
	std::set<CUevent> events;
	std::map<CUdeviceptr, std::shared_ptr<Allocation>> allocations;
	std::map<const char *, size_t> pinned;
	std::map<std::string, Injection> injections;
	std::map<std::string, long> counts;
};

extern Driver &driver;

long setting(const char *name, long fallback);
CUcontext current_context();
CUresult admit(const char *function, bool needs_context);
CUresult inject(const char *function);
CUresult disturb_captures();
bool linked(CUdevice device, int physical);

std::shared_ptr<Queue> start_queue(CUcontext context, bool blocking);
std::shared_ptr<Queue> queue_of(CUstream stream);
Point enqueue_work(const std::shared_ptr<Queue> &queue, std::function<CUresult()> work);
void wait_for(Lock &lock, const Point &point);
void synchronise_context(Lock &lock, CUcontext context);

// The bytes behind a device range that context may use, or null. They outlive a free.
std::shared_ptr<char> device_bytes(CUcontext context, CUdeviceptr p, size_t size);

#define REQUIRE(condition, result) \
	if (!(condition)) return result

#define BEGIN(needs_context)  \
	Lock lock(driver.mutex); \
	driver.progress.wait(lock, [] { return !needs_context || !driver.blocked; }); \
	if (CUresult refused = admit(__func__, needs_context)) return refused

#define API() BEGIN(false)
#define CONTEXT_API() \
	BEGIN(true);      \
	[[maybe_unused]] CUcontext context = current_context()
