// A device's random generator. As CUDA's, its state is a seed and an offset, in 16 bytes. (CUDAGeneratorImpl.cpp.)
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include "streams.h"

namespace standin {

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(DeviceIndex device) : GeneratorImpl({c10::kCUDA, device}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // A generator of the host's, for one kernel.
  at::Generator next() {
    state_.offset += 4;
    return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(state_.seed) + state_.offset));
  }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "RNG state is wrong size");
    memcpy(&state_, bytes.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state_}, at::kByte);
    memcpy(bytes.data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* clone = new DeviceGenerator(device_.index());
    clone->state_ = state_;
    return clone;
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;
};

// Each process starts with a random seed. (CUDAGeneratorImpl.cpp, getDefaultCUDAGenerator.)
inline const at::Generator& default_generator(DeviceIndex device) {
  static auto& generators = *[] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < device_count(); index++) made->emplace_back(at::make_generator<DeviceGenerator>(index)).seed();
    return made;
  }();
  return generators.at(device < 0 ? current_device : device);
}

}  // namespace standin
