// Devices, streams and events. A stream is a queue of functions, which a thread runs in order.
#pragma once

#include <Python.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace standin {

using Clock = std::chrono::steady_clock;
using c10::DeviceIndex;

constexpr int MOST_DEVICES = 64;
// torch hands out its streams in turn from a pool for each priority. (c10/cuda/CUDAStream.cpp, kStreamsPerPool.)
constexpr int POOL_STREAMS = 32;
constexpr int STREAMS = 1 + 2 * POOL_STREAMS;

struct Counters {
  std::atomic<int64_t> kernels, waits;
  std::atomic<int64_t> nanoseconds;  // The host's CPU time in computing what a GPU would have.
};

struct Queue {
  std::deque<std::function<void()>> kernels;  // The first is running.
  std::atomic<bool> is_busy;
};

// These are never destroyed, since streams may still run as the process ends.
inline auto& state_lock = *new std::mutex;
inline auto& state_changed = *new std::condition_variable;
inline auto* queues = new Queue[MOST_DEVICES][STREAMS]();

inline Counters counters;
inline std::atomic<int> busy_queues;
inline std::atomic<int> sync_debug_mode;
inline std::atomic<bool> has_failed;      // After a failed assertion, every call fails. (CUDA Runtime API, cudaErrorAssert.)
inline std::atomic<bool> is_initialized;  // A child that is forked after that cannot use CUDA.
inline bool is_bad_fork;
inline thread_local DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[MOST_DEVICES];

// CUDA reads the variable once, at its first call.
inline int device_count() {
  static const int count = [] {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return atoi(getenv("STANDIN_GPUS"));
    return *visible ? 1 + int(std::count(visible, visible + strlen(visible), ',')) : 0;
  }();
  return count;
}

inline void check_device() {
  TORCH_CHECK(!is_bad_fork, "Cannot re-initialize CUDA in forked subprocess.");
  TORCH_CHECK(!has_failed, "CUDA error: device-side assert triggered");
}

inline c10::Stream stream_of(DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, device < 0 ? current_device : device}, id);
}

inline c10::Stream current_stream(DeviceIndex device = -1) {
  return stream_of(device, current_streams[device < 0 ? current_device : device]);
}

inline Queue& queue_of(c10::Stream stream) {
  return queues[stream.device_index()][stream.id()];
}

inline void run_queue(Queue& queue) {
  std::unique_lock held(state_lock);
  while (!queue.kernels.empty()) {
    auto kernel = std::move(queue.kernels.front());
    held.unlock();
    kernel();
    kernel = nullptr;  // What it has kept alive may need the lock to be freed.
    held.lock();
    queue.kernels.pop_front();
  }
  queue.is_busy = false;
  busy_queues--;
  state_changed.notify_all();
}

// Launches return at once, and kernels run in their order. (CUDA Programming Guide, "Streams".)
inline void launch(Queue& queue, std::function<void()> kernel) {
  std::lock_guard held(state_lock);
  queue.kernels.push_back(std::move(kernel));
  if (!queue.is_busy.exchange(true)) {
    busy_queues++;
    std::thread(run_queue, std::ref(queue)).detach();
  }
}

// The place in a stream where an event was recorded.
struct Mark {
  std::atomic<bool> is_reached;
  Clock::time_point time;
};

inline std::shared_ptr<Mark> mark_end(Queue& queue) {
  auto mark = std::make_shared<Mark>();
  auto reach = [mark] {
    std::lock_guard held(state_lock);
    mark->time = Clock::now();
    mark->is_reached = true;
    state_changed.notify_all();
  };
  queue.is_busy ? launch(queue, reach) : reach();
  return mark;
}

// No signal ends this wait. It lets go of the GIL, which NCCL's kernels need here.
inline void wait_for(const Mark& mark) {
  if (mark.is_reached) return;
  auto* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  {
    std::unique_lock held(state_lock);
    state_changed.wait(held, [&] { return mark.is_reached.load(); });
  }
  if (thread) PyEval_RestoreThread(thread);
}

inline void drain(Queue& queue) {
  if (queue.is_busy) wait_for(*mark_end(queue));
  check_device();
}

// A wait that a GPU's host would have too. (c10/cuda/CUDAFunctions.h, warn_or_error_on_sync.)
inline void synchronize(c10::Stream stream) {
  counters.waits++;
  TORCH_CHECK(sync_debug_mode < 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode) TORCH_WARN("called a synchronizing CUDA operation");
  drain(queue_of(stream));
}

// What torch's own code, such as autograd and futures, knows of devices, streams and events.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  using Event = std::shared_ptr<Mark>;

  static const Mark& mark_of(void* event) { return **static_cast<Event*>(event); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    current_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override { return stream_of(device.index(), 0); }
  Stream getNewStream(Device device, int priority) const override { return getStreamFromGlobalPool(device, priority < 0); }

  Stream getStreamFromGlobalPool(Device device, bool is_urgent) const override {
    static std::atomic<unsigned> taken[2];
    return stream_of(device.index(), 1 + is_urgent * POOL_STREAMS + taken[is_urgent]++ % POOL_STREAMS);
  }

  Stream exchangeStream(Stream stream) const override {
    return stream_of(stream.device_index(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }

  bool queryStream(const Stream& stream) const override {
    check_device();
    return !queue_of(stream).is_busy;
  }

  void synchronizeStream(const Stream& stream) const override { synchronize(stream); }

  void synchronizeDevice(DeviceIndex device) const override {
    counters.waits++;
    for (Queue& queue : queues[device < 0 ? current_device : device]) drain(queue);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = mark_end(queue_of(stream));
  }

  void block(void* event, const Stream& stream) const override {
    if (event && !mark_of(event).is_reached) launch(queue_of(stream), [mark = *static_cast<Event*>(event)] { wait_for(*mark); });
  }

  bool queryEvent(void* event) const override {
    check_device();
    return !event || mark_of(event).is_reached;
  }

  void synchronizeEvent(void* event) const override {
    counters.waits++;
    if (event) wait_for(*Event(*static_cast<Event*>(event)));
    check_device();
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "CUDA error: device not ready");
    return std::chrono::duration<double, std::milli>(mark_of(end).time - mark_of(start).time).count();
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override;  // In memory.h.
};

inline const Guard guard;

}  // namespace standin
