// The reference loops for attention against closed forms and finite
// differences.

#include "AttentionLayer.h"

#include "headwater/Runtime/KernelAbi.h"

#include <numeric>

using namespace headwater;
using namespace headwater::test;
using namespace headwater::test::attention;
using testing::FloatNear;
using testing::Pointwise;

namespace {
class ReferenceAttentionTest : public testing::TestWithParam<Case> {};
} // namespace

TEST(ReferenceAttentionFormulaTest, MasksAndBiasesAsTheSchemaSays) {
  // Every product is 1, so the scores differ by bias and ALiBi alone.
  Tensor ones = floats({1, 1, 1}), value = floats({10, 20, 40});
  Tensor bias = floats({0, std::log(3.0F), 0});
  Tensor result = floats({0, 0, 0}), logSumExp = floats({0, 0, 0});
  int32_t length = 2;
  auto rows = [](const Tensor &tensor) {
    return BoundView{getAddress(tensor), {0, 0, 1}};
  };
  runReference(
      BoundAttention{.batch = 1,
                     .queryHeads = 1,
                     .keyHeads = 1,
                     .queryLength = 3,
                     .keyLength = 3,
                     .headSize = 1,
                     .valueSize = 1,
                     .dtype = DType::F32,
                     .biasType = DType::F32,
                     .scale = 5,
                     .causal = true,
                     .alibiSlopes = {std::log(2.0F)},
                     .query = rows(ones),
                     .key = rows(ones),
                     .value = rows(value),
                     .result = rows(result),
                     .bias = {getAddress(bias), {0, 0, 0}},
                     .logSumExp = getAddress(logSumExp),
                     .keyLengths = reinterpret_cast<DevicePointer>(&length)});
  // The weights are [1], [1/2, 3] and [1/4, 3/2], times exp(5).
  EXPECT_THAT(toVector(result),
              Pointwise(FloatNear(1e-4), {10.0F, 130.0F / 7, 130.0F / 7}));
  EXPECT_THAT(toVector(logSumExp),
              Pointwise(FloatNear(1e-5),
                        {5.0F, 5 + std::log(3.5F), 5 + std::log(1.75F)}));
}

TEST(ReferenceAttentionFormulaTest, AttendsEvenlyUnderAHugeBias) {
  Tensor ones = floats({1, 1, 1}), value = floats({10, 20, 60});
  Tensor bias = floats({-3e38, -3e38, -3e38}), result = floats({0});
  runReference(BoundAttention{.batch = 1,
                              .queryHeads = 1,
                              .keyHeads = 1,
                              .queryLength = 1,
                              .keyLength = 3,
                              .headSize = 1,
                              .valueSize = 1,
                              .dtype = DType::F32,
                              .biasType = DType::F32,
                              .query = {getAddress(ones), {0, 0, 1}},
                              .key = {getAddress(ones), {0, 0, 1}},
                              .value = {getAddress(value), {0, 0, 1}},
                              .result = {getAddress(result), {0, 0, 1}},
                              .bias = {getAddress(bias), {0, 0, 0}}});
  EXPECT_FLOAT_EQ(toVector(result)[0], 30);
}

TEST_P(ReferenceAttentionTest, GradientsMatchFiniteDifferences) {
  Case c = GetParam();
  c.batch = c.heads = 2;
  c.keyHeads = std::min<int64_t>(c.keyHeads, 2);
  c.queries = 3;
  c.keys = 4;
  c.size = 2;
  c.dtype = c.biasType = DType::F32;
  LibraryCalls calls(Target::Cpu);
  Layer layer(calls, c);
  Control control{7, 3};
  layer.forward.control = layer.backward.control =
      reinterpret_cast<DevicePointer>(&control);
  auto getLoss = [&] {
    runReference(layer.forward);
    std::vector<float> result = toVector(calls.tensors["result"]);
    return std::inner_product(
        result.begin(), result.end(),
        calls.tensors["resultGrad"].getElements<float>().begin(), 0.0);
  };
  getLoss();
  runReference(layer.backward);

  constexpr float kStep = 1.0F / 128;
  for (std::string name : {"query", "key", "value", "bias"}) {
    if (!calls.tensors.contains(name))
      continue;
    std::vector<float> expected;
    for (float &element : calls.tensors[name].getElements<float>()) {
      float original = std::exchange(element, element + kStep);
      double above = getLoss();
      element = original - kStep;
      expected.push_back(static_cast<float>(above - getLoss()) / (2 * kStep));
      element = original;
    }
    EXPECT_THAT(toVector(calls.tensors[name + "Grad"]),
                Pointwise(FloatNear(1e-3), expected))
        << name;
  }
}

INSTANTIATE_TEST_SUITE_P(
    , ReferenceAttentionTest,
    testing::Values(
        Case{.name = "CausalAlibi", .causal = true, .alibi = true},
        Case{.name = "Window", .before = 2, .after = 2},
        Case{.name = "Grouped", .keyHeads = 1, .valueSize = 3},
        Case{.name = "Bias", .bias = "hq", .biasGrad = true},
        Case{.name = "Lengths", .keyLengths = {4, 2}},
        Case{
            .name = "Packed", .queryStarts = {0, 2, 5}, .keyStarts = {0, 4, 6}},
        Case{.name = "Dropout", .bias = "b", .biasGrad = true, .dropout = 0.4}),
    testing::PrintToStringParamName());
