// Which kernel of attention an H100 takes. (ATen/native/transformers/cuda/sdp_utils.cpp.)
#pragma once

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <torch/version.h>

namespace standin {

inline int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const std::optional<at::Tensor>& mask,
                                double, bool is_causal, std::optional<double>, bool) {
  auto& settings = at::globalContext();
  auto is_plain = [&](const at::Tensor& each) {
    return each.dim() == 4 && each.numel() && each.stride(3) == 1 && each.size(0) == query.size(0);
  };
  if (is_plain(query) && is_plain(key) && is_plain(value)) {
    bool is_half = query.element_size() == 2, has_mask = mask && mask->defined();
    bool is_grouped = query.size(1) != key.size(1), is_square = query.size(2) == key.size(2);
    int64_t size = query.size(3), alignment = 16 / query.element_size();
    bool is_aligned = size % alignment == 0 && value.size(3) % alignment == 0;
    if (settings.userEnabledCuDNNSDP() && is_half && is_aligned && size <= 128 && key.size(2) > 1 && (is_square || !is_causal))
      return int64_t(at::SDPBackend::cudnn_attention);
    if (settings.userEnabledFlashSDP() && is_half && !has_mask && size == value.size(3) && size <= 256 && (is_square || !is_causal))
      return int64_t(at::SDPBackend::flash_attention);
    if (settings.userEnabledMemEfficientSDP() && query.element_size() <= 4 && is_aligned && (!is_grouped || TORCH_VERSION_MINOR >= 14))
      return int64_t(at::SDPBackend::efficient_attention);
  }
  TORCH_CHECK(settings.userEnabledMathSDP(), "No available kernel. Aborting execution.");
  return int64_t(at::SDPBackend::math);
}

}  // namespace standin
