// Fills torch's slots for CUDA, and gives Python the few functions that ../cuda.py builds `torch.cuda` on.
#include <ATen/detail/CUDAHooksInterface.h>
#include <pthread.h>
#include <torch/csrc/Event.h>

#include "attention.h"
#include "backend.h"
#include "kernels.h"

namespace standin {

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return device_count() > 0; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasPrimaryContext(DeviceIndex) const override { return is_initialized; }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return standin::current_device; }
  void setCurrentDevice(DeviceIndex device) const override { guard.setDevice({c10::kCUDA, device}); }
  DeviceIndex exchangeDevice(DeviceIndex device) const override { return device < 0 ? -1 : guard.exchangeDevice({c10::kCUDA, device}).index(); }
  DeviceIndex maybeExchangeDevice(DeviceIndex device) const override { return exchangeDevice(device); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return bool(pinned_blocks.find(address)); }
  at::Generator getNewGenerator(DeviceIndex device) const override { return at::make_generator<DeviceGenerator>(device); }
  const at::Generator& getDefaultGenerator(DeviceIndex device) const override { return default_generator(device); }
};

void lock_all() {
  for (auto* lock : {&state_lock, &device_blocks.lock, &pinned_blocks.lock}) lock->lock();
}

void unlock_all() {
  for (auto* lock : {&state_lock, &device_blocks.lock, &pinned_blocks.lock}) lock->unlock();
}

void after_fork() {
  unlock_all();
  is_bad_fork = is_initialized;
}

// Once torch's own library has registered all that it has.
void install(const std::set<std::string>& taken) {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, &guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator, UINT8_MAX);
  c10d::TimerRegistry()->Register(c10::kCUDA, [](c10::Device device) { return std::make_unique<Timer>(device); }, c10::REGISTRY_PREFERRED);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;  // torch warns of each kernel that is replaced.
  c10::WarningUtils::WarningHandlerGuard quietly(&silent);
  register_kernels(taken);
  pthread_atfork(lock_all, unlock_all, after_fork);
}

void launch_python(c10::Stream stream, py::function kernel, const Blocks& blocks) {
  launch_on(blocks, stream, [function = kernel.release().ptr()] {
    auto gil = PyGILState_Ensure();
    if (!PyObject_CallNoArgs(function)) {
      PyErr_Print();
      _exit(70);  // A fault of the model must not pass for one of raypar's.
    }
    Py_DECREF(function);
    PyGILState_Release(gil);
  });
}

void define(py::module_& module) {
  module.def("install", &install);
  module.def("initialize", [] { is_initialized = true; });
  module.def("is_bad_fork", [] { return is_bad_fork; });
  module.def("device_count", &device_count);
  module.def("current_device", [] { return int(current_device); });
  module.def("exchange_device", [](DeviceIndex device) { return int(Hooks().exchangeDevice(device)); });
  module.def("default_generator", [](DeviceIndex device) { return default_generator(device); });
  module.def("current_stream", [](DeviceIndex device) { return current_stream(device).id(); });
  module.def("set_stream", [](DeviceIndex device, c10::StreamId id) { guard.exchangeStream(stream_of(device, id)); });
  module.def("new_stream", [](int priority) { return guard.getNewStream(guard.getDevice(), priority).id(); });
  module.def("synchronize", [] { guard.synchronizeDevice(-1); });
  module.def("elapsed_time", [](py::handle start, py::handle end) {
    return reinterpret_cast<THPEvent*>(start.ptr())->event.elapsedTime(reinterpret_cast<THPEvent*>(end.ptr())->event);
  });
  module.def("set_sync_debug_mode", [](int mode) { sync_debug_mode = mode; });
  module.def("launch", &launch_python);

  py::class_<Block, std::shared_ptr<Block>>(module, "Block");
  module.def("block_at", [](uintptr_t address) { return device_blocks.find(other_side(reinterpret_cast<void*>(address))); });
  module.attr("DEVICE_BIT") = DEVICE_BIT;
  module.def("resize_storage", [](c10::Storage storage, size_t size) { resize_storage(*storage.unsafeGetStorageImpl(), size); });
  module.def("set_capacity", [](int64_t bytes) { device_capacity = bytes; });
  module.def("empty_pinned_cache", &PinnedAllocator::empty_cache);
  module.def("make_hollow_from", [](size_t bytes) {
    least_hollow_bytes = bytes;
    static auto* counting = new CountingAllocator;
    c10::SetCPUAllocator(counting, UINT8_MAX);
  });

  py::class_<Gauge>(module, "Gauge")
      .def_property_readonly("now", [](Gauge& gauge) { return gauge.now.load(); })
      .def_property_readonly("peak", [](Gauge& gauge) { return gauge.peak.load(); })
      .def("reset_peak", [](Gauge& gauge) { gauge.peak = gauge.now.load(); });
  auto shared = py::return_value_policy::reference;
  module.def("device_bytes", [](DeviceIndex device) { return &device_bytes[device]; }, shared);
  module.attr("pinned_bytes") = py::cast(&pinned_bytes, shared);
  module.attr("host_bytes") = py::cast(&host_bytes, shared);
  module.def("kernels", [] { return counters.kernels.load(); });
  module.def("waits", [] { return counters.waits.load(); });
  module.def("kernel_seconds", [] { return counters.nanoseconds / 1e9; });

  // Its base class exists only once torch.distributed is being imported.
  module.def("backend_class", [module](py::function make_logic) {
    return py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "ProcessGroupNCCL")
        .def(py::init([make_logic](py::args arguments) { return c10::make_intrusive<Backend>(make_logic(*arguments)); }))
        .def_property_readonly("options", [](Backend& backend) -> py::object { return backend.logic().attr("options"); });
  });
}

}  // namespace standin

// This is imported before torch's own library, which looks the hooks up once.
PYBIND11_MODULE(standin_native, module) {
  at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<standin::Hooks>(); }, c10::REGISTRY_PREFERRED);
  standin::define(module);
}
