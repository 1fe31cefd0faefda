// Streams and events. Each stream is a thread that dawdles before every piece of work, so that
// code which leaves out a synchronisation reads stale data.

#include <random>
#include <thread>

#include "driver.h"

static void serve(std::shared_ptr<Queue> queue) {
	Lock lock(driver.mutex);
	for (;;) {
		driver.progress.wait(lock, [&] { return !queue->tasks.empty() || queue->destroyed; });
		if (queue->tasks.empty()) break;
		queue->tasks.front()(lock);
		queue->tasks.pop_front();
		queue->finished++;
		driver.progress.notify_all();
	}
	queue->context->queues.erase(queue);
}

std::shared_ptr<Queue> start_queue(CUcontext context, bool blocking) {
	auto queue = std::make_shared<Queue>();
	queue->context = context;
	queue->blocking = blocking;
	context->queues.insert(queue);
	std::thread(serve, queue).detach();
	return queue;
}

std::shared_ptr<Queue> queue_of(CUstream stream) {
	static thread_local std::map<CUcontext, std::shared_ptr<Queue>> per_thread;
	CUcontext context = current_context();
	if (!stream || stream == CU_STREAM_LEGACY) return context->default_queue;
	if (stream == CU_STREAM_PER_THREAD) {
		if (!per_thread[context]) per_thread[context] = start_queue(context, true);
		return per_thread[context];
	}
	return driver.streams.count(stream) && !stream->queue->destroyed ? stream->queue : nullptr;
}

void wait_for(Lock &lock, const Point &point) {
	driver.progress.wait(lock, [&] { return point.passed(); });
}

static Point tail_of(const std::shared_ptr<Queue> &queue) { return {queue, queue->queued}; }

// Queues a task, behind the default stream or the blocking streams where CUDA says so.
static Point enqueue(const std::shared_ptr<Queue> &queue, std::function<void(Lock &)> task) {
	std::vector<Point> earlier;
	CUcontext context = queue->context;
	if (queue->blocking) earlier.push_back(tail_of(context->default_queue));
	for (auto &other : context->queues) {
		if (queue == context->default_queue && other->blocking) earlier.push_back(tail_of(other));
	}
	queue->tasks.push_back([=](Lock &lock) {
		for (const Point &point : earlier) wait_for(lock, point);
		task(lock);
	});
	queue->queued++;
	driver.progress.notify_all();
	return tail_of(queue);
}

Point enqueue_work(const std::shared_ptr<Queue> &queue, std::function<CUresult()> work) {
	static const long mean_delay = setting("TESTCUDA_DELAY_US", 200);
	static std::minstd_rand random;
	std::chrono::microseconds delay(mean_delay / 2 + random() % (mean_delay + 1));
	CUcontext context = queue->context;
	return enqueue(queue, [=](Lock &lock) {
		driver.progress.wait(lock, [] { return !driver.frozen; });
		if (!context->fault) context->fault = inject("work");
		if (context->fault) return;
		lock.unlock();
		std::this_thread::sleep_for(delay);
		CUresult result = work();
		lock.lock();
		if (!context->fault) context->fault = result;
	});
}

void synchronise_context(Lock &lock, CUcontext context) {
	driver.counts["syncs"]++;
	std::vector<Point> tails;
	for (auto &queue : context->queues) tails.push_back(tail_of(queue));
	for (const Point &tail : tails) wait_for(lock, tail);
}

#define STREAM_API(stream)          \
	CONTEXT_API();                  \
	auto queue = queue_of(stream); \
	REQUIRE(queue, CUDA_ERROR_INVALID_HANDLE)

#define EVENT_API(event) \
	CONTEXT_API();       \
	REQUIRE(driver.events.count(event), CUDA_ERROR_INVALID_HANDLE)

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned int flags, int) {
	CONTEXT_API();
	*stream = new CUstream_st{start_queue(context, !(flags & CU_STREAM_NON_BLOCKING))};
	driver.streams.insert(*stream);
	return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned int flags) { return cuStreamCreateWithPriority(stream, flags, 0); }

CUresult cuStreamDestroy(CUstream stream) {
	CONTEXT_API();
	REQUIRE(driver.streams.erase(stream), CUDA_ERROR_INVALID_HANDLE);
	stream->queue->destroyed = true;
	delete stream;
	driver.progress.notify_all();
	return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
	STREAM_API(stream);
	return tail_of(queue).passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
	STREAM_API(stream);
	driver.counts["blocking"]++;
	wait_for(lock, enqueue(queue, [](Lock &) {}));
	return context->fault;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned int flags) {
	STREAM_API(stream);
	REQUIRE(driver.events.count(event), CUDA_ERROR_INVALID_HANDLE);
	REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
	enqueue(queue, [point = event->point](Lock &lock) { wait_for(lock, point); });
	return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
	STREAM_API(stream);
	enqueue_work(queue, [=] {
		function(argument);
		return CUDA_SUCCESS;
	});
	return CUDA_SUCCESS;
}

// Capture is only a state that can be asked about, and broken; no graph comes of it.
static thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
	std::swap(*mode, thread_mode);
	return CUDA_SUCCESS;
}

CUresult disturb_captures() {
	CUresult result = CUDA_SUCCESS;
	for (CUstream stream : driver.streams) {
		if (stream->queue->capturing && stream->queue->global && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
			stream->queue->broken = true;
			result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
		}
	}
	return result;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
	STREAM_API(stream);
	queue->capturing = true;
	queue->global = mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
	queue->broken = false;
	return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
	STREAM_API(stream);
	queue->capturing = false;
	*graph = nullptr;
	return queue->broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
	STREAM_API(stream);
	for (auto &other : context->queues) {
		REQUIRE(queue != context->default_queue || !other->capturing || !other->blocking, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
	}
	*status = queue->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
	return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned int) {
	CONTEXT_API();
	*event = new CUevent_st{context, {}};
	driver.events.insert(*event);
	return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
	EVENT_API(event);
	driver.events.erase(event);
	delete event;
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
	STREAM_API(stream);
	REQUIRE(driver.events.count(event) && event->context == queue->context, CUDA_ERROR_INVALID_HANDLE);
	event->point = enqueue(queue, [](Lock &) {});
	return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
	EVENT_API(event);
	return event->point.passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
	EVENT_API(event);
	driver.counts["blocking"]++;
	wait_for(lock, Point(event->point));
	return context->fault;
}
