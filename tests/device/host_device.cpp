// A second device for torch, whose memory is the host's.
//
// It has its own allocator and pinned memory, and autograd gives it a thread. It runs an operator by copying the
// arguments to the CPU and the results back. Like CUDA, it can warn whenever Python would have to wait for it: at a
// blocking copy to or from the host, and at a read of one value. It has no sparse tensors and no convolution.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

// As in torch.cuda.set_sync_debug_mode: 0 is silent, 1 warns and 2 raises. Python sets it through ctypes.
extern "C" {
int sync_debug_mode = 0;
int refuses_float64 = 0;  // as MPS does
}

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// ---- Syncs

// The copies by which an operator runs on the CPU are this device's own business, and do not count.
thread_local int operators_running = 0;

struct RunningOperator {
  RunningOperator() { ++operators_running; }
  ~RunningOperator() { --operators_running; }
};

void note_sync() {
  if (operators_running > 0 || sync_debug_mode == 0) return;
  TORCH_CHECK(sync_debug_mode == 1, "called a synchronizing CUDA operation");
  TORCH_WARN("called a synchronizing CUDA operation");
}

// ---- Memory

void* allocate_bytes(size_t size) { return ::operator new(size + 1, std::align_val_t(64)); }
void free_bytes(void* start) { ::operator delete(start, std::align_val_t(64)); }

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* start = allocate_bytes(size);
    return {start, start, free_bytes, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};

// Never destroyed, since tensors may be freed while the process exits.
auto& pinned_lock = *new std::mutex;
auto& pinned_sizes = *new std::map<const void*, size_t>;

void free_pinned(void* start) {
  std::lock_guard<std::mutex> lock(pinned_lock);
  pinned_sizes.erase(start);
  free_bytes(start);
}

struct PinnedAllocator : DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    void* start = allocate_bytes(size);
    std::lock_guard<std::mutex> lock(pinned_lock);
    pinned_sizes[start] = size;
    return {start, start, free_pinned, c10::Device(c10::kCPU)};
  }
};

DeviceAllocator device_allocator;
PinnedAllocator pinned_allocator;

void resize_storage(const c10::Storage& storage, size_t size) {
  auto memory = device_allocator.allocate(size);
  if (storage.data()) std::memcpy(memory.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(size);
}

// ---- What torch asks of any backend

struct Hooks : at::PrivateUse1HooksInterface {
  // Older torch lacks the first two, so they cannot say `override`.
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* start) const override {
    std::lock_guard<std::mutex> lock(pinned_lock);
    return pinned_sizes.count(start) > 0;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

// There is one device, and one stream whose work is always done.
struct Guard : c10::impl::DeviceGuardImplInterface {
  static c10::Stream only_stream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return only_stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return only_stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only_stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  void block(void*, const c10::Stream&) const override {}
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

const bool is_registered = [] {
  c10::SetAllocator(kType, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

// ---- The operators that cannot be run by copying

at::ScalarType supported(optional<at::ScalarType> given) {
  auto dtype = c10::dtype_or_default(given);
  bool is_wide = dtype == at::kDouble || dtype == at::kComplexDouble;
  TORCH_CHECK_TYPE(!(refuses_float64 && is_wide), "this device doesn't support float64");
  return dtype;
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &device_allocator, kKeys, supported(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, kKeys, supported(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t needed = at::detail::computeStorageNbytes(sizes, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) { return at::native::set_(tensor, std::move(storage)); }

Tensor& set_view(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  if (strides.data()) {
    inner->set_sizes_and_strides(sizes, strides);
  } else {
    inner->set_sizes_contiguous(sizes);
  }
  return tensor;
}

// A CPU tensor on the same memory.
Tensor seen_from_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  if (!non_blocking && source.is_cpu() != target.is_cpu()) note_sync();
  seen_from_host(target).copy_(seen_from_host(source));
  return target;
}

Tensor resize_and_copy(const Tensor& source, const Tensor& target) {
  if (!target.is_cpu()) resize(target, source.sizes(), std::nullopt);
  return copy(source, target, /*non_blocking=*/true);
}

at::Scalar read_value(const Tensor& tensor) {
  note_sync();
  return seen_from_host(tensor).item();
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  RunningOperator running;
  at::native::cpu_fallback(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_local_scalar_dense", read_value);
  // Views touch no values, so torch's own code serves.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}
