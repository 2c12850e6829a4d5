// The accelerator "standin". Its memory is the host's and its kernels are the CPU's, so they run at once, but the host
// learns of their results as late as it would from a busy GPU.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <deque>
#include <mutex>

// __init__.py mirrors it.
struct Gauges {
    long launches, waits, used, peak, limit;
    long drains;  // the waits that leave the device with nothing to do
    long lag;     // how many launches the device is behind the host
    long failed;  // after an assertion, every call but an allocation raises
};

extern "C" {
Gauges standin_gauges = {.lag = 1000};
}

namespace {

Gauges &gauges = standin_gauges;
constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(TYPE, 0);
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);
thread_local bool is_in_kernel = false;
std::recursive_mutex turn;  // autograd has a thread of its own for the device

struct Download {
    long launch;
    at::Tensor from, to;
};
auto &downloads = *new std::deque<Download>;  // never destroyed, since its tensors may belong to Python
long finished = 0;

void finish_up_to(long launch) {
    std::lock_guard guard(turn);
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
    finished = std::max(finished, launch);
    for (; !downloads.empty() && downloads.front().launch <= finished; downloads.pop_front()) {
        auto &[_, from, to] = downloads.front();
        std::memcpy(to.data_ptr(), from.data_ptr(), to.nbytes());
    }
}

void check_context() {
    if (gauges.failed) finish_up_to(gauges.launches);
    TORCH_CHECK(!gauges.failed, "stand-in error: device-side assert triggered");
}

void launch() {
    if (is_in_kernel) return;
    check_context();
    finish_up_to(++gauges.launches - gauges.lag);
}

void wait_for(long launch) {
    if (is_in_kernel) return;
    check_context();
    gauges.waits++;
    gauges.drains += launch == gauges.launches;
    finish_up_to(launch);
}

struct InKernel {
    bool was_inside = is_in_kernel;
    InKernel() { launch(), is_in_kernel = true; }
    ~InKernel() { is_in_kernel = was_inside; }
};

struct Block {
    size_t size;
    alignas(64) char data[];
};

struct Memory final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        if (!size) return {nullptr, DEVICE};
        std::lock_guard guard(turn);
        bool fits = !gauges.limit || gauges.used + long(size) <= gauges.limit;
        TORCH_CHECK_WITH(OutOfMemoryError, fits, "stand-in out of memory");
        auto *block = static_cast<Block *>(std::aligned_alloc(64, sizeof(Block) + (size + 63) / 64 * 64));
        gauges.peak = std::max(gauges.peak, gauges.used += block->size = size);
        std::memset(block->data, 0xFF, size);  // a nan in every float dtype
        return {block->data, block, release, DEVICE};
    }

    static void release(void *context) {
        std::lock_guard guard(turn);
        auto *block = static_cast<Block *>(context);
        gauges.used -= block->size;
        std::memset(block->data, 0xFF, block->size);
        std::free(block);
    }

    void copy_data(void *to, const void *from, size_t size) const override { std::memcpy(to, from, size); }
} memory;

void reallocate(const c10::Storage &storage, size_t size) {
    c10::DataPtr fresh = memory.allocate(size);
    if (size_t kept = std::min(size, storage.nbytes())) std::memcpy(fresh.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(size);
}

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    c10::Allocator *getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }
    void resizePrivateUse1Bytes(const c10::Storage &storage, size_t size) const override { reallocate(storage, size); }
};

// An event is the number of the launch before it, plus one.
struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return TYPE; }
    c10::DeviceIndex deviceCount() const noexcept override { return 1; }
    c10::Device getDevice() const override { return DEVICE; }
    c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
    void setDevice(c10::Device) const override {}
    void uncheckedSetDevice(c10::Device) const noexcept override {}
    c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
    c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
    c10::Stream exchangeStream(c10::Stream) const override { return getStream(DEVICE); }
    void block(void *, const c10::Stream &) const override {}
    void record(void **event, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override {
        *event = reinterpret_cast<void *>(gauges.launches + 1);
    }
    bool queryEvent(void *event) const override { return check_context(), reinterpret_cast<long>(event) - 1 <= finished; }
    bool queryStream(const c10::Stream &) const override { return finished == gauges.launches; }
    void synchronizeEvent(void *event) const override { wait_for(reinterpret_cast<long>(event) - 1); }
    void synchronizeStream(const c10::Stream &) const override { wait_for(gauges.launches); }
    void synchronizeDevice(c10::DeviceIndex) const override { wait_for(gauges.launches); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

using Sizes = c10::IntArrayRef;
template <class T>
using Maybe = std::optional<T>;

at::Tensor empty(Sizes shape, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>,
                 Maybe<at::MemoryFormat> format) {
    return at::detail::empty_generic(shape, &memory, KEYS, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(Sizes shape, Sizes strides, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device>,
                         Maybe<bool>) {
    return at::detail::empty_strided_generic(shape, strides, &memory, KEYS, c10::dtype_or_default(dtype));
}

void grow_to_fit(const at::Tensor &tensor) {
    size_t size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    if (tensor.numel() && size > tensor.storage().nbytes()) reallocate(tensor.storage(), size);
}

const at::Tensor &resize(const at::Tensor &tensor, Sizes shape, Maybe<at::MemoryFormat> format) {
    if (tensor.sizes() != shape) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
    if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    return grow_to_fit(tensor), tensor;
}

at::Tensor &set_storage(at::Tensor &tensor, c10::Storage storage, int64_t offset, Sizes shape, Sizes strides) {
    c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    impl->set_storage_keep_dtype(std::move(storage));
    impl->set_storage_offset(offset);
    strides.size() == shape.size() ? impl->set_sizes_and_strides(shape, strides) : impl->set_sizes_contiguous(shape);
    return grow_to_fit(tensor), tensor;
}

at::Tensor on_host(const at::Tensor &tensor) {
    if (tensor.is_cpu()) return tensor;
    at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
}

at::Tensor copy_from(const at::Tensor &from, const at::Tensor &to, bool non_blocking) {
    launch();
    if (to.is_cpu() && non_blocking && to.is_contiguous()) {
        std::lock_guard guard(turn);
        downloads.push_back({gauges.launches, to.clone().copy_(on_host(from)), to});
        return to;
    }
    if (to.is_cpu()) wait_for(gauges.launches);
    on_host(to).copy_(on_host(from));
    return to;
}

at::Tensor copy_and_resize(const at::Tensor &from, const at::Tensor &to) {
    return copy_from(from, to.sizes() == from.sizes() ? to : to.resize_(from.sizes()), false);
}

at::Scalar item(const at::Tensor &tensor) { return wait_for(gauges.launches), on_host(tensor).item(); }

void run_on_cpu(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    InKernel inside;
    at::native::cpu_fallback(op, stack);
}

// Like a GPU's kernels, it returns before its assertion is heard of.
void run_asserting(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    InKernel inside;
    torch::jit::Stack arguments = *stack;
    try {
        at::native::cpu_fallback(op, stack);
    } catch (const c10::Error &) {
        *stack = std::move(arguments);
        torch::jit::drop(*stack, op.schema().arguments().size());
        for (size_t count = op.schema().returns().size(); count; count--) stack->push_back(empty({}, {}, {}, {}, {}, {}));
        gauges.failed = 1;
    }
}

void view_as_on_cpu(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

template <auto kernel>
void serve(torch::Library &library, std::initializer_list<const char *> names) {
    for (const char *name : names) library.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
    c10::SetAllocator(TYPE, &memory);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("resize_", resize);
    library.impl("set_.source_Storage_storage_offset", set_storage);
    library.impl("_copy_from", copy_from);
    library.impl("_copy_from_and_resize", copy_and_resize);
    library.impl("_local_scalar_dense", item);
    serve<view_as_on_cpu>(library, {"view", "as_strided", "unfold", "_reshape_alias", "view_as_real", "view_as_complex"});
    serve<view_as_on_cpu>(library, {"set_.source_Tensor", "set_.source_Storage", "is_set_to"});
    serve<run_on_cpu>(library, {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "cat"});
    serve<run_asserting>(library, {"binary_cross_entropy", "multinomial", "nll_loss_forward", "_assert_async.msg"});
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
    using namespace at;
    KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
    KERNEL_PRIVATEUSEONE(bmm, lower_precision_fp)
    KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
    KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
    KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
    KERNEL_PRIVATEUSEONE(layer_norm, fp32)
    KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}

}  // namespace

extern "C" bool standin_launch() {
    if (!gauges.failed) launch();
    return !gauges.failed;
}
