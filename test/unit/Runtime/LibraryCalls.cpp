#include "LibraryCalls.h"

using namespace headwater;
using namespace headwater::format;
using namespace headwater::test;

DevicePointer test::getAddress(const Tensor &tensor) {
  return reinterpret_cast<DevicePointer>(tensor.getBytes().data());
}

bool test::hasHopper() {
  absl::StatusOr<DeviceInfo> gpu = probeDevice(Target::Cuda);
  return gpu.ok() && std::ranges::count(gpu->features, "sm_90") > 0;
}

std::vector<float> test::widen(const Tensor &tensor) {
  std::vector<float> elements(tensor.getNumElements());
  DevicePointer address = getAddress(tensor);
  for (int64_t i = 0; i < std::ssize(elements); ++i)
    elements[i] = loadElement(tensor.getDType(), address, i);
  return elements;
}

DevicePointer LibraryCalls::unset(const std::string &name, DType dtype,
                                  int64_t size) {
  const Tensor &tensor = tensors[name] = Tensor(dtype, {size});
  std::ranges::fill(tensor.getBytes(), std::byte{0xff});
  buffers[name] = program.state(name, StateKind::Weight, size, true, dtype);
  return getAddress(tensor);
}

DevicePointer LibraryCalls::random(const std::string &name, DType dtype,
                                   int64_t size) {
  DevicePointer address = unset(name, dtype, size);
  std::uniform_real_distribution<float> distribution(-1.5, 1.5);
  for (int64_t i = 0; i < size; ++i)
    storeElement(dtype, address, i, distribution(generator));
  return address;
}

DevicePointer LibraryCalls::counts(const std::string &name,
                                   std::vector<int32_t> values) {
  DevicePointer address = unset(name, DType::I32, std::ssize(values));
  std::ranges::copy(values, reinterpret_cast<int32_t *>(address));
  return address;
}

std::unique_ptr<Address> LibraryCalls::lower(DevicePointer pointer) {
  for (const auto &[name, tensor] : tensors)
    if (size_t offset = pointer - getAddress(tensor);
        offset <= tensor.getBytes().size())
      return program.address(
          buffers[name],
          static_cast<int64_t>(offset / getByteWidth(tensor.getDType())));
  return nullptr;
}

std::unique_ptr<ViewT> LibraryCalls::lower(const BoundView &view) {
  if (!view)
    return nullptr;
  auto lowered = std::make_unique<ViewT>();
  lowered->address = lower(view.address);
  for (int64_t stride : view.strides)
    lowered->strides.push_back(lowerExtent(stride));
  return lowered;
}

void LibraryCalls::add(const BoundMatmul &op) {
  references.emplace_back([op] { runReference(op); });
  MatmulT matmul;
  matmul.batch = lowerExtent(op.batch);
  matmul.m = lowerExtent(op.m);
  matmul.n = lowerExtent(op.n);
  matmul.k = lowerExtent(op.k);
  matmul.lhs = lower(op.lhs);
  matmul.rhs = lower(op.rhs);
  matmul.result = lower(op.result);
  matmul.scale = op.scale;
  matmul.bias = lower(op.bias);
  matmul.addend = lower(op.addend);
  matmul.gelu = lower(op.gelu);
  matmul.exact_gelu = op.exactGelu;
  matmul.slope_at = lower(op.slopeAt);
  matmul.column_sums = lower(op.columnSums);
  matmul.allow_tf32 = op.allowTf32;
  program.add(std::move(matmul), "/matmul");
}

void LibraryCalls::add(const BoundAttention &op) {
  references.emplace_back([op] { runReference(op); });
  AttentionT attention;
  attention.batch = lowerExtent(op.batch);
  attention.query_heads = lowerExtent(op.queryHeads);
  attention.key_heads = lowerExtent(op.keyHeads);
  attention.query_length = lowerExtent(op.queryLength);
  attention.key_length = lowerExtent(op.keyLength);
  attention.head_size = lowerExtent(op.headSize);
  attention.value_size = lowerExtent(op.valueSize);
  attention.scale = op.scale;
  attention.causal = op.causal;
  attention.window_before = lowerExtent(op.windowBefore);
  attention.window_after = lowerExtent(op.windowAfter);
  attention.alibi_slopes = op.alibiSlopes;
  attention.dropout_ratio = op.dropoutRatio;
  attention.dropout_stream = op.dropoutStream;
  attention.query = lower(op.query);
  attention.key = lower(op.key);
  attention.value = lower(op.value);
  attention.result = lower(op.result);
  attention.log_sum_exp = lower(op.logSumExp);
  attention.bias = lower(op.bias);
  attention.key_lengths = lower(op.keyLengths);
  attention.query_starts = lower(op.queryStarts);
  attention.key_starts = lower(op.keyStarts);
  attention.query_capacity = lowerExtent(op.queryCapacity);
  attention.key_capacity = lowerExtent(op.keyCapacity);
  attention.result_grad = lower(op.resultGrad);
  attention.query_grad = lower(op.queryGrad);
  attention.key_grad = lower(op.keyGrad);
  attention.value_grad = lower(op.valueGrad);
  attention.bias_grad = lower(op.biasGrad);
  program.add(std::move(attention), "/attention");
}

void LibraryCalls::add(const BoundConvolution &op) {
  references.emplace_back([op] { runReference(op); });
  ConvolutionT convolution;
  convolution.result = static_cast<ConvolutionPart>(op.result);
  for (const ConvolutionArray &array : op.arrays) {
    auto lowered = std::make_unique<ConvolutionViewT>();
    lowered->view = std::make_unique<ViewT>();
    lowered->view->address = lower(array.address);
    for (int axis = 0; axis < op.spatialAxes + 2; ++axis) {
      lowered->view->strides.push_back(lowerExtent(array.strides[axis]));
      lowered->shape.push_back(lowerExtent(array.sizes[axis]));
    }
    convolution.arrays.push_back(std::move(lowered));
  }
  for (int axis = 0; axis < op.spatialAxes; ++axis) {
    convolution.strides.push_back(op.strides[axis]);
    convolution.dilations.push_back(op.dilations[axis]);
    convolution.pads.push_back(lowerExtent(op.pads[axis]));
  }
  convolution.groups = op.groups;
  program.add(std::move(convolution), "/convolution");
}

static testing::AssertionResult isClose(const Tensor &actualTensor,
                                        const Tensor &expectedTensor,
                                        float tolerance) {
  std::vector<float> actual = widen(actualTensor);
  std::vector<float> expected = widen(expectedTensor);
  float largest = 1e-2;
  for (float element : expected)
    largest = std::fmax(largest, std::abs(element));
  for (size_t i = 0; i < actual.size(); ++i)
    if (std::isnan(actual[i]) != std::isnan(expected[i]) ||
        std::abs(actual[i] - expected[i]) > tolerance * largest)
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not "
             << expected[i];
  return testing::AssertionSuccess();
}

void LibraryCalls::expectSameAsReference(float tolerance,
                                         std::string_view ignored) {
  std::unique_ptr<Session> session = open();
  NamedTensors initial;
  for (const auto &[name, tensor] : tensors)
    initial[name] = unwrap(session->readState(name));
  for (const auto &reference : references)
    reference();

  for (int call = 0; call < 3 && !testing::Test::HasFailure(); ++call) {
    for (const auto &[name, tensor] : initial)
      ASSERT_TRUE(session->writeState(name, tensor).ok());
    unwrap(session->call(kRunEntry, {}));
    for (const auto &[name, tensor] : tensors)
      if (tensor.getDType() != DType::I32 && name != ignored)
        EXPECT_TRUE(
            isClose(unwrap(session->readState(name)), tensor, tolerance))
            << "in " << name << ", call " << call;
  }
}

std::string LibraryCalls::getProfileNames() const {
  std::string names;
  for (const CommandTiming &timing : unwrap(open()->profile(kRunEntry, {})))
    names += timing.name + "\n";
  return names;
}
