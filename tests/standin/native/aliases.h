// Showing a device's tensor to a CPU kernel, and making that kernel's result the device's. No values are copied.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/SparseTensorUtils.h>

#include "memory.h"

namespace standin {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;

inline Tensor tensor_like(const Tensor& like, c10::Storage storage, DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// Make `target` a sparse tensor like `like`, of its indices and values after `move`.
inline Tensor sparse_like(const Tensor& like, Tensor target, DispatchKey key, Tensor (*move)(const Tensor&)) {
  auto* from = at::sparse::get_sparse_impl(like);
  if (!target.defined()) target = at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(key), like.dtype());
  auto* to = at::sparse::get_sparse_impl(target);
  to->raw_resize_(from->sparse_dim(), from->dense_dim(), like.sizes());
  to->set_indices_and_values_unsafe(move(from->indices()), move(from->values()));
  to->set_coalesced(from->coalesced());
  return target;
}

inline std::shared_ptr<Block> block_of(const Tensor& tensor) {
  if (!tensor.has_storage()) return nullptr;
  const void* start = tensor.storage().data();
  return tensor.is_cuda() ? device_blocks.find(other_side(start)) : pinned_blocks.find(start);
}

inline Tensor host_alias(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  if (tensor.is_sparse()) return sparse_like(tensor, {}, DispatchKey::SparseCPU, host_alias);
  const auto& storage = tensor.storage();
  TORCH_CHECK(!tensor.numel() || storage.data(), "CUDA error: an illegal memory access was encountered");
  c10::DataPtr memory(other_side(storage.data()), c10::kCPU);
  return tensor_like(tensor, {{}, storage.nbytes(), std::move(memory), c10::GetCPUAllocator(), true}, DispatchKey::CPU);
}

// For a kernel that works out only its results' shapes.
inline Tensor meta_alias(const Tensor& tensor) {
  c10::Storage storage({}, tensor.storage().nbytes(), c10::GetAllocator(c10::kMeta), true);
  return tensor_like(tensor, std::move(storage), DispatchKey::Meta);
}

// A kernel's new memory as the device's. That of a kernel which has computed no values holds zeros, or is hollow.
inline c10::DataPtr device_memory(const c10::Storage& made) {
  size_t size = made.nbytes();
  if (made.device_type() == c10::kCPU && made.use_count() == 1 && made.data_ptr().get_context())
    return DeviceAllocator::adopt(made.set_data_ptr({nullptr, c10::kCPU}), size);
  auto memory = device_allocator.allocate(size);
  if (size && size < least_hollow_bytes) {
    if (made.device_type() == c10::kCPU) memcpy(other_side(memory.get()), made.data(), size);
    else memset(other_side(memory.get()), 0, size);
  }
  return memory;
}

inline Tensor device_result(const Tensor& made) {
  if (made.is_sparse()) return sparse_like(made, {}, DispatchKey::SparseCUDA, [](const Tensor& part) { return device_result(part.clone()); });
  c10::Storage storage({}, made.storage().nbytes(), device_memory(made.storage()), &device_allocator, true);
  return tensor_like(made, std::move(storage), DispatchKey::CUDA);
}

// A kernel may have resized the alias of a tensor that it writes.
inline void follow_alias(const Tensor& tensor, const Tensor& alias) {
  if (tensor.is_sparse()) {
    sparse_like(alias, tensor, DispatchKey::SparseCUDA, [](const Tensor& part) { return device_result(part.clone()); });
    return;
  }
  if (const auto& storage = tensor.storage(); size_t size = alias.storage().nbytes()) {
    if (size > storage.nbytes()) {
      storage.set_data_ptr_noswap(device_memory(alias.storage()));
      storage.set_nbytes(size);
    }
  }
  if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides())
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
}

}  // namespace standin
