// The native shell of ProcessGroupNCCL, which torch's own groups and DDP need. Its logic is in ../torch_nccl.py.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "streams.h"

namespace standin {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// `wait` orders the streams, and blocks the host only in a barrier. An aborted kernel ends like any other. (WorkNCCL.)
class Work final : public c10d::Work {
 public:
  Work(c10::Stream stream, const Tensors& outputs, bool is_barrier) : outputs_(outputs), is_barrier_(is_barrier) {
    c10::StreamGuard on_stream(stream);
    end_.record(stream);
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream.device()});
    future_->markCompleted(outputs);
  }

  void synchronize() override { end_.block(current_stream(end_.device_index())); }

  bool wait(std::chrono::milliseconds) override {
    synchronize();
    if (is_barrier_) standin::synchronize(current_stream(end_.device_index()));
    return true;
  }

  bool isCompleted() override { return end_.query(); }
  bool isSuccess() const override { return true; }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  c10::Event end_{c10::kCUDA};
  Tensors outputs_;
  bool is_barrier_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class Backend final : public c10d::Backend {
 public:
  // Each method of `logic` returns the stream that it has used and its outputs, or None if there is nothing to wait for.
  explicit Backend(py::object logic) : c10d::Backend(logic.attr("rank").cast<int>(), logic.attr("size").cast<int>()), logic_(logic.release()) {}

  ~Backend() override {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    logic_.dec_ref();
  }

  py::handle logic() const { return logic_; }
  const std::string getBackendName() const override { return "nccl"; }
  bool supportsCoalescing() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }
  void setTimeout(std::chrono::milliseconds) override {}
  void eagerConnectSingleDevice(at::Device) override { call("connect"); }
  void startCoalescing() override { call("start_coalescing"); }
  WorkPtr endCoalescing() override { return call("end_coalescing"); }
  void abort() override { call("abort"); }
  void shutdown() override { call("shutdown"); }

  WorkPtr barrier(const c10d::BarrierOptions& opts) override { return call("barrier", opts); }
  WorkPtr send(Tensors& tensors, int peer, int) override { return call("send", tensors[0], peer); }
  WorkPtr recv(Tensors& tensors, int peer, int) override { return call("recv", tensors[0], peer); }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override { return call("broadcast", tensors[0], opts); }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override { return call("reduce", tensors[0], opts); }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override { return call("all_reduce", tensors, opts); }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override { return call("all_reduce", tensors, opts); }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    return call("all_gather", outputs[0], inputs[0], opts);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) override {
    return call("all_gather_into_tensors", Tensors{output}, Tensors{input}, opts);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    return call("all_gather_into_tensors", outputs, inputs, opts);
  }
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& opts) override {
    return call("reduce_scatter", outputs[0], inputs[0], opts);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& opts) override {
    return call("reduce_scatter_tensors", Tensors{output}, Tensors{input}, opts);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& opts) override {
    return call("reduce_scatter_tensors", outputs, inputs, opts);
  }
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override {
    return call("gather", outputs.empty() ? Tensors{} : outputs[0], inputs[0], opts);
  }
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override {
    return call("scatter", outputs[0], inputs.empty() ? Tensors{} : inputs[0], opts);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override {
    return call("all_to_all", outputs, inputs, opts);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& rows_in, std::vector<int64_t>& rows_out,
                        const c10d::AllToAllOptions& opts) override {
    return call("all_to_all_single", output, input, rows_in, rows_out, opts);
  }

 private:
  template <typename... Arguments>
  WorkPtr call(const char* method, const Arguments&... arguments) {
    py::gil_scoped_acquire gil;
    py::object answer = logic_.attr(method)(arguments...);
    if (answer.is_none()) return nullptr;
    auto [stream, outputs] = answer.cast<std::pair<c10::Stream, Tensors>>();
    return c10::make_intrusive<Work>(stream, outputs, !strcmp(method, "barrier"));
  }

  py::handle logic_;
};

// DDP times its first steps with one for each kind of device.
struct Timer final : c10d::Timer {
  explicit Timer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace standin
