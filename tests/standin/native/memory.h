// The device's memory, and the host's pinned memory. Both are really the host's ordinary memory.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <bit>
#include <map>

#include "streams.h"

namespace standin {

// A device's address is the host's with this bit set, so the host crashes if it reads one.
constexpr uintptr_t DEVICE_BIT = 1ull << 60;
constexpr int GARBAGE = 0xFF;  // NaN as a float, -1 as an integer.

inline void* other_side(const void* address) {
  return address ? reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ DEVICE_BIT) : nullptr;
}

struct Gauge {
  std::atomic<int64_t> now, peak;
  void add(int64_t bytes) { peak = std::max<int64_t>(peak, now += bytes); }
};

inline Gauge device_bytes[MOST_DEVICES], pinned_bytes, host_bytes;
inline int64_t device_capacity;  // Of each device, for this process.
// From this size on, memory is hollow: it has addresses and is counted, but holds no values.
inline size_t least_hollow_bytes = SIZE_MAX;

// Held while the host does what is the device's work. Where memory is hollow, that time is counted.
class Computing {
 public:
  static inline thread_local int depth = 0;

  Computing() : started_(depth++ ? 0 : cpu_time()) {}

  ~Computing() {
    if (!--depth) counters.nanoseconds += cpu_time() - started_;
  }

 private:
  static int64_t cpu_time() {
    timespec now{};
    if (least_hollow_bytes != SIZE_MAX) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
  }

  int64_t started_;
};

struct Block {
  c10::DataPtr memory;
  size_t size;
  c10::Stream stream = current_stream();  // torch gives the memory to this stream's next tensor as soon as it is freed.
  bool is_hollow = false;
  std::atomic<bool> has_other_streams;    // Unless `record_stream` has been called.
  std::atomic<int> users;                 // The queued kernels that read or write it.

  ~Block() {
    if (is_hollow) munmap(memory.get(), size);
  }
};

using Blocks = std::vector<std::shared_ptr<Block>>;

// Live blocks by their addresses on the host.
class BlockTable {
 public:
  std::mutex lock;

  void add(std::shared_ptr<Block> block) {
    std::lock_guard held(lock);
    blocks_[static_cast<char*>(block->memory.get())] = std::move(block);
  }

  std::shared_ptr<Block> remove(void* start) {
    std::lock_guard held(lock);
    return std::move(blocks_.extract(static_cast<char*>(start)).mapped());
  }

  std::shared_ptr<Block> find(const void* address) {
    std::lock_guard held(lock);
    auto after = blocks_.upper_bound(static_cast<const char*>(address));
    if (after == blocks_.begin()) return nullptr;
    auto& [start, block] = *--after;
    return address < start + block->size ? block : nullptr;
  }

 private:
  std::map<const char*, std::shared_ptr<Block>> blocks_;
};

inline auto& device_blocks = *new BlockTable;
inline auto& pinned_blocks = *new BlockTable;

// Until the kernel has run, the blocks count as in use.
inline void launch_on(const Blocks& blocks, c10::Stream stream, std::function<void()> kernel) {
  for (auto& block : blocks) block->users++;
  launch(queue_of(stream), [blocks, kernel = std::move(kernel)] {
    kernel();
    for (auto& block : blocks) block->users--;
  });
}

struct DeviceAllocator final : c10::Allocator {
  // Fresh memory is garbage.
  c10::DataPtr allocate(size_t size) override {
    Computing computing;
    check_device();
    if (!size) return {nullptr, guard.getDevice()};
    require_room(size);
    if (size >= least_hollow_bytes) {
      void* range = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      return adopt({range, c10::kCPU}, size, true);
    }
    auto memory = c10::GetDefaultCPUAllocator()->allocate(size);
    memset(memory.get(), GARBAGE, size);
    return adopt(std::move(memory), size);
  }

  // Make the host's memory, such as a CPU kernel's result, the current device's.
  static c10::DataPtr adopt(c10::DataPtr memory, size_t size, bool is_hollow = false) {
    if (!size) return {nullptr, guard.getDevice()};
    require_room(size);
    void* start = memory.get();
    device_blocks.add(std::shared_ptr<Block>(new Block{.memory = std::move(memory), .size = size, .is_hollow = is_hollow}));
    device_bytes[current_device].add(size);
    return {other_side(start), start, &release, guard.getDevice()};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    auto written = device_blocks.find(other_side(target)), read = device_blocks.find(other_side(source));
    if (read->users) drain(queue_of(current_stream()));
    if (!written->is_hollow && !read->is_hollow) memcpy(other_side(target), other_side(source), size);
  }

 private:
  static void require_room(size_t size) {
    bool fits = device_bytes[current_device].now + size <= size_t(device_capacity);
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ", size, " bytes.");
  }

  // The next tensor may overwrite what another stream still uses, so here one does. (torch's notes on CUDA semantics.)
  static void release(void* start) {
    Computing computing;
    auto block = device_blocks.remove(start);
    device_bytes[block->stream.device_index()].add(-block->size);
    if (block->users && !block->has_other_streams && !block->is_hollow && !is_bad_fork)
      launch(queue_of(block->stream), [block] { memset(block->memory.get(), GARBAGE, block->size); });
  }
};

inline auto& device_allocator = *new DeviceAllocator;

inline void Guard::recordDataPtrOnStream(const c10::DataPtr& data, const Stream&) const {
  if (auto block = device_blocks.find(other_side(data.get()))) block->has_other_streams = true;
}

inline void resize_storage(c10::StorageImpl& storage, size_t size) {
  c10::DeviceGuard on_device(storage.device());
  auto fresh = device_allocator.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) device_allocator.copy_data(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

// torch rounds each size up to a power of two, and keeps what is freed. (ATen/core/CachingHostAllocator.h.)
struct PinnedAllocator final : c10::Allocator {
  static inline int spare[64];  // Freed blocks, by the logarithm of their size.

  c10::DataPtr allocate(size_t size) override {
    check_device();
    if (!size) return {nullptr, c10::kCPU};
    auto memory = c10::GetDefaultCPUAllocator()->allocate(size);
    void* start = memory.get();
    if (size < least_hollow_bytes) memset(start, GARBAGE, size);
    pinned_blocks.add(std::shared_ptr<Block>(new Block{.memory = std::move(memory), .size = size}));
    std::lock_guard held(pinned_blocks.lock);
    if (int& count = spare[std::bit_width(size - 1)]) count--;
    else pinned_bytes.add(std::bit_ceil(size));
    return {start, start, &release, c10::kCPU};
  }

  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }

  static void empty_cache() {
    std::lock_guard held(pinned_blocks.lock);
    for (int power = 0; power < 64; power++) pinned_bytes.add(-(int64_t(std::exchange(spare[power], 0)) << power));
  }

 private:
  static void release(void* start) {
    auto block = pinned_blocks.remove(start);
    std::lock_guard held(pinned_blocks.lock);
    spare[std::bit_width(block->size - 1)]++;
  }
};

inline auto& pinned_allocator = *new PinnedAllocator;

// Counts the bytes of the host's own tensors.
struct CountingAllocator final : c10::Allocator {
  static constexpr size_t HEADER = 64;  // Before each block, with the bytes that it counts for. It keeps the alignment.

  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, c10::kCPU};
    auto* header = static_cast<size_t*>(c10::alloc_cpu(HEADER + size));
    host_bytes.add(*header = Computing::depth ? 0 : size);  // What a kernel allocates stands for the device's memory.
    void* start = header + HEADER / sizeof *header;
    return {start, start, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }

 private:
  static void release(void* start) {
    if (!start) return;
    auto* header = static_cast<size_t*>(start) - HEADER / sizeof(size_t);
    host_bytes.add(-*header);
    c10::free_cpu(header);
  }
};

}  // namespace standin
