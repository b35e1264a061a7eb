// Every operation on the device is the CPU's kernel, run on aliases of its tensors.
//
// It runs at once, unless queued kernels use its tensors. Then simple arithmetic in place is queued too, and for anything
// else the host first waits for the current stream, as it would behind a full launch queue. Nothing waits for *another*
// stream, so a tensor that one is still writing gives whatever happens to be there.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <regex>

#include "aliases.h"
#include "generator.h"

namespace standin {

inline bool matches(const std::string& name, const std::regex& pattern) {
  return std::regex_match(name, pattern);
}

// The CPU's kernels call other operations, which the host's autograd and autocast are not to see.
struct BelowAutograd {
  at::AutoDispatchBelowADInplaceOrView autograd;
  c10::impl::ExcludeDispatchKeyGuard autocast{DispatchKey::AutocastCPU};
};

template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(function(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); at++) list.set(at, map_tensors(list.get(at), function));
  return list;
}

inline bool is_in_use(const Blocks& blocks) {
  return std::any_of(blocks.begin(), blocks.end(), [](auto& block) { return block->users > 0; });
}

inline bool has_hollow(const Blocks& blocks) {
  return std::any_of(blocks.begin(), blocks.end(), [](auto& block) { return block->is_hollow; });
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const std::string& name) {
    // The host needs these ones' results, or their results' shapes depend on values.
    static const std::regex waiting("_local_scalar_dense|equal|nonzero|masked_select|bincount|_unique2?|unique_\\w+|_to_sparse");
    static const std::regex queueable("(_foreach_)?(add|sub|mul|div|addcmul|addcdiv|lerp|zero|fill)_|_fused_(adamw?|sgd)_");
    always_waits_ = matches(name, waiting);
    is_queueable_ = matches(name, queueable);
    is_foreach_ = name.starts_with("_foreach_");
    is_repeat_ = name == "repeat_interleave";
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
    Computing computing;
    counters.kernels++;
    BelowAutograd below_autograd;
    const auto& arguments = op.schema().arguments();
    c10::IValue* values = &stack->back() + 1 - arguments.size();
    Operands operands = survey(op, values);
    c10::DeviceGuard on_device(operands.device.value_or(guard.getDevice()));
    check_device();

    bool is_queued = is_queueable_ && is_in_use(operands.blocks);
    if (always_waits_ || operands.has_mask || (is_repeat_ && stack->back().isNone())) synchronize(current_stream());
    else if (!is_queued && is_in_use(operands.blocks)) drain(queue_of(current_stream()));

    bool is_hollow = has_hollow(operands.blocks);
    std::vector<Aliased> aliased;
    for (size_t at = 0; at < arguments.size(); at++) values[at] = for_the_host(arguments[at], values[at], is_hollow, aliased);
    bool is_sparse = keys.has_any(DispatchKeySet(DispatchKey::Sparse));
    DispatchKeySet host(is_hollow ? DispatchKey::Meta : is_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU);

    if (is_queued && !is_hollow) {
      launch_on(operands.blocks, current_stream(), [op, host, own = torch::jit::Stack(values, values + arguments.size())]() mutable {
        c10::InferenceMode no_autograd;
        op.redispatchBoxed(host, &own);
      });
      torch::jit::drop(*stack, arguments.size() - op.schema().returns().size());  // It returns its first, or nothing.
    } else {
      compute(op, host, stack);
    }

    for (auto& [tensor, alias, is_written] : aliased) {
      if (is_written) follow_alias(tensor, alias);
      if (is_written && is_foreach_ && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    }
    for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); result++) {
      *result = map_tensors(*result, [&](const Tensor& made) {
        auto known = std::find_if(aliased.begin(), aliased.end(), [&](auto& each) { return each.alias.is_same(made); });
        return known == aliased.end() ? device_result(made) : known->tensor;
      });
    }
  }

 private:
  struct Operands {
    std::optional<c10::Device> device;
    Blocks blocks;          // Listed only if they may be in use or hollow.
    bool has_mask = false;  // Indexing by one waits, as does indexing by a tensor on the host.
  };

  struct Aliased {
    Tensor tensor, alias;
    bool is_written;
  };

  static bool is_written(const c10::Argument& argument) {
    const auto* alias = argument.alias_info();
    return alias && (alias->isWrite() || (!alias->containedTypes().empty() && alias->containedTypes()[0].isWrite()));
  }

  Operands survey(const c10::OperatorHandle& op, const c10::IValue* values) const {
    Operands found;
    for (const auto& argument : op.schema().arguments()) {
      const auto& value = *values++;
      if (value.isDevice() && value.toDevice().has_index()) found.device = value.toDevice();
      bool is_index = value.isOptionalTensorList() && argument.name() == "indices";
      map_tensors(value, [&](const Tensor& tensor) {
        bool may_be_on_host = is_index || is_foreach_ || (!tensor.dim() && !is_written(argument));
        TORCH_CHECK(tensor.is_cuda() ? tensor.device() == found.device.value_or(tensor.device()) : may_be_on_host,
                    "Expected all tensors to be on the same device, but got ", argument.name(), " on ", tensor.device(), " in ", op.operator_name());
        found.has_mask |= is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
        if (tensor.is_cuda()) found.device = tensor.device();
        if (tensor.is_cuda() && (busy_queues || least_hollow_bytes != SIZE_MAX))
          if (auto block = block_of(tensor)) found.blocks.push_back(block);
        return tensor;
      });
    }
    return found;
  }

  static c10::IValue for_the_host(const c10::Argument& argument, const c10::IValue& value, bool is_hollow, std::vector<Aliased>& aliased) {
    if (value.isDevice()) return c10::Device(is_hollow ? c10::kMeta : c10::kCPU);
    if (argument.name() == "generator") {
      auto generator = value.isNone() ? default_generator(-1) : value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      return generator.get<DeviceGenerator>()->next();
    }
    return map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) return tensor;
      // Kernels tell by identity whether they work in place. Lists are long, and their kernels do not ask.
      for (size_t at = 0; at < aliased.size() && value.isTensor(); at++) {
        if (aliased[at].tensor.is_same(tensor)) {
          aliased[at].is_written |= is_written(argument);
          return aliased[at].alias;
        }
      }
      aliased.push_back({tensor, is_hollow ? meta_alias(tensor) : host_alias(tensor), is_written(argument)});
      return aliased.back().alias;
    });
  }

  // A GPU's kernel cannot raise. Where the CPU's refuses a value, such as an index, it fails an assertion.
  static void compute(const c10::OperatorHandle& op, DispatchKeySet host, torch::jit::Stack* stack) {
    static const std::regex about_values("index out of range|out of bounds|probability tensor");
    try {
      op.redispatchBoxed(host, stack);
    } catch (const c10::Error& error) {
      if (!std::regex_search(error.msg(), about_values)) throw;
      has_failed = true;
      check_device();
    }
  }

  bool always_waits_, is_queueable_, is_foreach_, is_repeat_;
};

// Between the host and the device it waits for the stream, unless it is told not to. (ATen/native/cuda/Copy.cu.)
inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta() || target.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (target.is_meta() || !target.numel()) return target;
  Computing computing;
  counters.kernels++;
  BelowAutograd below_autograd;
  c10::Stream stream = current_stream((target.is_cuda() ? target : source).device().index());
  check_device();
  Blocks blocks;
  for (const Tensor& tensor : {target, source})
    if (auto block = block_of(tensor)) blocks.push_back(block);
  bool crosses = target.is_cuda() != source.is_cuda(), is_pinned = blocks.size() == 2;
  // A download into ordinary memory waits in any case. (CUDA Runtime API, "API synchronization behavior".)
  if (crosses && (!non_blocking || (target.is_cpu() && !is_pinned))) synchronize(stream);
  else if (!is_pinned && is_in_use(blocks)) drain(queue_of(stream));

  if (has_hollow(blocks)) {
    if (target.nbytes() < least_hollow_bytes && !(block_of(target) && block_of(target)->is_hollow)) host_alias(target).zero_();
  } else if (is_pinned && (crosses ? non_blocking : is_in_use(blocks))) {
    // It is late, so that a host which does not wait for it sees garbage, or overwrites what it was to send.
    auto delay = std::chrono::microseconds(target.is_cpu() ? 500 : 0);
    launch_on(blocks, stream, [delay, to = tensor_like(target, host_alias(target).storage(), DispatchKey::CPU),
                               from = tensor_like(source, host_alias(source).storage(), DispatchKey::CPU)] {
      std::this_thread::sleep_for(delay);
      c10::InferenceMode no_autograd;
      to.copy_(from);
    });
  } else {
    host_alias(target).copy_(host_alias(source));
  }
  return target;
}

inline void fail_unless(const Tensor& condition) {
  launch_on({block_of(condition)}, current_stream(condition.device().index()), [alias = host_alias(condition)] {
    if (!alias.is_nonzero()) has_failed = true;
  });
}

// The CPU's kernel would draw from the host's generator.
inline std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  if (!train.value_or(true)) p = 0;
  auto kept = at::empty_like(input, at::kBool).bernoulli_(1 - p);
  return {input.mul(kept).mul_(p == 1 ? 0 : 1 / (1 - p)), kept};
}

inline Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout>, std::optional<c10::Device> device,
                    std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard on_device(*device);
  return at::detail::empty_generic(sizes, &device_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(type), format);
}

inline Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                            std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard on_device(*device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(type));
}

// For operations that touch no values, such as views.
template <DispatchKey host>
void as_on_the_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(host), stack);
}

// `taken` are the operations that have a kernel for the device from elsewhere.
inline void register_kernels(std::set<std::string> taken) {
  auto* dense = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto* sparse = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::SparseCUDA, __FILE__, __LINE__);
  auto own = [&](const char* name, auto* function) {
    dense->impl(name, function);
    taken.insert(name);
  };
  own("empty.memory_format", &empty);
  own("empty_strided", &empty_strided);
  own("copy_", &copy);
  own("native_dropout", &dropout);
  own("_assert_async", &fail_unless);
  own("_assert_async.msg", +[](const Tensor& condition, std::string_view) { fail_unless(condition); });
  own("record_stream", +[](Tensor& tensor, c10::Stream stream) { guard.recordDataPtrOnStream(tensor.storage().data_ptr(), stream); });

  // These are one kernel on a GPU, and on the CPU are made of other operations.
  const std::regex composite("_foreach_\\w+|convolution(_backward)?|_grouped_mm");
  const std::regex valueless("set_|is_set_to");
  // A sparse tensor's structure is the same on any device.
  const std::regex structural("_sparse_coo_tensor_with_dims\\w*|_nnz|_dim[IV]|(sparse|dense)_dim|is_coalesced|_coalesced_|sparse_resize\\w*|"
                              "empty(_like)?|clone|copy_\\w*|zero_|resize_as_sparse_");
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& id : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(id);
    if (!id.name.starts_with("aten::") || !op->hasSchema()) continue;
    std::string name = id.name.substr(6), full = toString(id).substr(6);
    const auto& results = op->schema().returns();
    bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    auto computing = [&] { return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(name)); };
    if (!taken.count(full) && (op->hasKernelForDispatchKey(DispatchKey::CPU) || matches(name, composite))) {
      bool is_free = is_view || matches(name, valueless);
      dense->impl(full.c_str(), is_free ? torch::CppFunction::makeFromBoxedFunction<as_on_the_host<DispatchKey::CPU>>() : computing());
    }
    if (op->hasKernelForDispatchKey(DispatchKey::SparseCPU)) {
      bool is_free = is_view || matches(name, structural);
      sparse->impl(full.c_str(), is_free ? torch::CppFunction::makeFromBoxedFunction<as_on_the_host<DispatchKey::SparseCPU>>() : computing());
    }
  }
}

}  // namespace standin
