// The reference loops for attention against closed forms and finite
// differences, and each device's attention against those loops.

#include "LibraryCalls.h"

#include "headwater/Runtime/KernelAbi.h"

#include <numeric>

using namespace headwater;
using namespace headwater::test;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Not;
using testing::Pointwise;

namespace {
struct Case {
  std::string name;
  int64_t batch = 3, heads = 4, keyHeads = 4;
  int64_t queries = 13, keys = 13, size = 8, valueSize = 0;
  DType dtype = DType::BF16;
  bool causal = false, alibi = false;
  /// Query, key and value are slices of one [batch, position, 3, head, size].
  bool fused = false;
  /// Heads are outside positions, as in [batch, head, position, size].
  bool headsFirst = false;
  /// Which of batch, head and query the bias has, as in "hq"; null for none.
  const char *bias = nullptr;
  bool biasGrad = false;
  DType biasType = DType::BF16;
  std::vector<int32_t> keyLengths, queryStarts, keyStarts;
  float dropout = 0;
  /// Whether a GPU is expected to do without cuDNN.
  bool fallback = false;
  /// Whether it is expected to use its kernels for short sequences instead.
  bool isShort = false;
  /// Whether Hopper is expected to use its tiled kernels instead.
  bool isTiled = false;
};

std::ostream &operator<<(std::ostream &stream, const Case &c) {
  return stream << c.name;
}

/// Makes the tensors of a case, and its two calls.
class Layer {
public:
  Layer(LibraryCalls &calls, const Case &c) : calls(calls), c(c) {
    describeForward();
    backward = forward;
    backward.resultGrad = rows("resultGrad", false, forward.valueSize, true);
    std::tie(backward.queryGrad, backward.keyGrad, backward.valueGrad) =
        makeInputs("Grad", false);
    if (c.biasGrad)
      backward.biasGrad = makeBias("biasGrad", false);
  }

  BoundAttention forward, backward;

private:
  /// Packed tensors have this many rows after the last sequence.
  static constexpr int64_t kSpareRows = 5;

  DevicePointer make(const std::string &name, DType dtype, int64_t size,
                     bool isSet) {
    return isSet ? calls.random(name, dtype, size)
                 : calls.unset(name, dtype, size);
  }

  BoundView rows(const std::string &name, bool ofKeys, int64_t size, bool isSet,
                 int64_t parts = 1) {
    int64_t heads = ofKeys ? c.keyHeads : c.heads;
    int64_t length = ofKeys ? c.keys : c.queries;
    int64_t positions = c.batch * length, width = parts * heads * size;
    if (forward.isPacked())
      positions = ofKeys ? forward.keyCapacity : forward.queryCapacity;
    DevicePointer address = make(name, c.dtype, positions * width, isSet);
    if (c.headsFirst)
      return {address, {length * width, length * size, size}};
    return {address, {forward.isPacked() ? 0 : length * width, size, width}};
  }

  std::tuple<BoundView, BoundView, BoundView>
  makeInputs(const std::string &suffix, bool isSet) {
    if (!c.fused)
      return {rows("query" + suffix, false, c.size, isSet),
              rows("key" + suffix, true, c.size, isSet),
              rows("value" + suffix, true, forward.valueSize, isSet)};
    BoundView all = rows("all" + suffix, false, c.size, isSet, 3);
    size_t step = c.heads * c.size * getByteWidth(c.dtype);
    return {all,
            {all.address + step, all.strides},
            {all.address + 2 * step, all.strides}};
  }

  BoundView makeBias(const std::string &name, bool isSet) {
    std::array sizes = {c.batch, c.heads, c.queries};
    BoundView view;
    int64_t size = c.keys;
    for (int axis = 2; axis >= 0; --axis) {
      if (!std::strchr(c.bias, "bhq"[axis]))
        continue;
      view.strides[axis] = size;
      size *= sizes[axis];
    }
    view.address = make(name, c.biasType, size, isSet);
    return view;
  }

  void describeForward() {
    forward = {.batch = c.batch,
               .queryHeads = c.heads,
               .keyHeads = c.keyHeads,
               .queryLength = c.queries,
               .keyLength = c.keys,
               .headSize = c.size,
               .valueSize = c.valueSize ? c.valueSize : c.size,
               .dtype = c.dtype,
               .biasType = c.biasType,
               .biasGradType = c.biasType,
               .scale = 1.5F / std::sqrt(static_cast<float>(c.size)),
               .causal = c.causal,
               .dropoutRatio = c.dropout};
    // These are not the slopes that cuDNN would choose by itself.
    for (int head = 0; c.alibi && head < c.heads; ++head)
      forward.alibiSlopes.push_back(0.1F * static_cast<float>(head + 1));
    if (!c.keyLengths.empty())
      forward.keyLengths = calls.counts("keyLengths", c.keyLengths);
    if (!c.queryStarts.empty()) {
      const auto &keyStarts = c.keyStarts.empty() ? c.queryStarts : c.keyStarts;
      forward.queryStarts = calls.counts("queryStarts", c.queryStarts);
      forward.keyStarts = calls.counts("keyStarts", keyStarts);
      forward.queryCapacity = c.queryStarts.back() + kSpareRows;
      forward.keyCapacity = keyStarts.back() + kSpareRows;
    }
    std::tie(forward.query, forward.key, forward.value) = makeInputs("", true);
    forward.result = rows("result", false, forward.valueSize, false);
    forward.logSumExp =
        calls.unset("logSumExp", DType::F32, c.batch * c.heads * c.queries);
    if (c.bias)
      forward.bias = makeBias("bias", true);
  }

  LibraryCalls &calls;
  const Case &c;
};

class AttentionTest : public testing::TestWithParam<std::tuple<Target, Case>> {
};
class AttentionSizesTest : public AttentionTest {};
class AttentionDropoutTest : public AttentionTest {};
class AttentionMaskTest : public AttentionTest {};
class ReferenceAttentionTest : public testing::TestWithParam<Case> {};
} // namespace

static std::string
getTestName(const testing::TestParamInfo<std::tuple<Target, Case>> &info) {
  auto [target, c] = info.param;
  return c.name + "_" + EnumNameTarget(target);
}

//===----------------------------------------------------------------------===//
// The reference
//===----------------------------------------------------------------------===//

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
        Case{.name = "Grouped", .keyHeads = 1, .valueSize = 3},
        Case{.name = "Bias", .bias = "hq", .biasGrad = true},
        Case{.name = "Lengths", .keyLengths = {4, 2}},
        Case{
            .name = "Packed", .queryStarts = {0, 2, 5}, .keyStarts = {0, 4, 6}},
        Case{.name = "Dropout", .bias = "b", .biasGrad = true, .dropout = 0.4}),
    testing::PrintToStringParamName());

//===----------------------------------------------------------------------===//
// Devices
//===----------------------------------------------------------------------===//

static bool hasTiledKernels() {
  absl::StatusOr<DeviceInfo> gpu = probeDevice(Target::Cuda);
  return gpu.ok() && std::ranges::count(gpu->features, "sm_90") > 0;
}

static void expectLibrary(const LibraryCalls &calls, Target target,
                          const Case &c) {
  if (target != Target::Cuda)
    return;
  if (c.fallback)
    EXPECT_THAT(calls.getProfileNames(), HasSubstr("fallback"));
  else if (c.isTiled && hasTiledKernels())
    EXPECT_THAT(calls.getProfileNames(),
                testing::AllOf(HasSubstr("tiled attention backward"),
                               Not(HasSubstr("cuDNN"))));
  else if (c.isShort)
    EXPECT_THAT(calls.getProfileNames(),
                testing::AllOf(HasSubstr("short attention backward"),
                               Not(HasSubstr("cuDNN"))));
  else
    EXPECT_THAT(calls.getProfileNames(),
                testing::AllOf(HasSubstr("cuDNN attention backward"),
                               Not(HasSubstr("fallback"))));
}

static void expectSameAsReference(Target target, const Case &c) {
  LibraryCalls calls(target);
  Layer layer(calls, c);
  calls.add(layer.forward);
  calls.add(layer.backward);
  expectLibrary(calls, target, c);
  // Nothing is promised about the statistics of rows beyond a sequence.
  calls.expectSameAsReference(c.dtype == DType::F32 ? 1e-4 : 2e-2,
                              c.queryStarts.empty() ? "" : "logSumExp");
}

TEST_P(AttentionTest, MatchesTheReference) {
  auto [target, c] = GetParam();
  SKIP_WITHOUT(target);
  expectSameAsReference(target, c);
}

// clang-format off
static const std::vector<Case> kCases = {
  {.name = "Plain"},
  {.name = "Half", .dtype = DType::F16, .causal = true},
  {.name = "HeadsFirst", .headsFirst = true},
  {.name = "Long", .batch = 1, .heads = 2, .keyHeads = 2, .queries = 197, .keys = 197, .size = 40},
  {.name = "OneHead", .batch = 1, .heads = 1, .keyHeads = 1, .causal = true},
  {.name = "OneQuery", .queries = 1},
  {.name = "OneQueryCausal", .queries = 1, .causal = true},
  {.name = "OneKey", .keys = 1},
  {.name = "FusedCausal", .causal = true, .fused = true},
  {.name = "FewerQueriesCausal", .queries = 12, .causal = true},
  {.name = "MoreQueriesCausal", .queries = 20, .causal = true},
  {.name = "Alibi", .causal = true, .alibi = true, .fused = true},
  {.name = "AlibiLengths", .batch = 2, .queries = 139, .keys = 140, .size = 64, .causal = true, .alibi = true, .keyLengths = {140, 3}},
  {.name = "Grouped", .keyHeads = 2, .causal = true},
  {.name = "GroupedLengths", .keyHeads = 1, .keyLengths = {13, 1, 6}},
  {.name = "WiderValues", .size = 16, .valueSize = 32},
  {.name = "LargeHeads", .size = 256},
  {.name = "Lengths", .fused = true, .keyLengths = {13, 1, 6}},
  {.name = "Bias", .queries = 16, .keys = 16, .bias = "bhq"},
  {.name = "BiasOdd", .bias = "bq"},
  {.name = "BiasOfKeys", .bias = "b", .fallback = true},
  {.name = "BiasFloat32", .bias = "bq", .biasType = DType::F32},
  {.name = "BiasGrad", .queries = 64, .keys = 64, .bias = "hq", .biasGrad = true},
  {.name = "BiasGradOdd", .causal = true, .bias = "hq", .biasGrad = true},
  {.name = "BiasGradLengths", .queries = 136, .keys = 136, .bias = "hq", .biasGrad = true, .keyLengths = {100, 1, 6}},
  {.name = "BiasGradCausal", .batch = 1, .queries = 200, .keys = 200, .causal = true, .bias = "hq", .biasGrad = true},
  {.name = "BiasGradFull", .queries = 16, .keys = 16, .bias = "bhq", .biasGrad = true},
  {.name = "BiasGradOverHeads", .queries = 16, .keys = 16, .bias = "bq", .biasGrad = true},
  {.name = "BiasGradOverBoth", .queries = 16, .keys = 16, .bias = "q", .biasGrad = true},
  {.name = "BiasGradOverQueries", .queries = 16, .keys = 16, .bias = "b", .biasGrad = true, .fallback = true},
  {.name = "BiasGradFloat32", .queries = 16, .keys = 16, .bias = "hq", .biasGrad = true, .biasType = DType::F32, .fallback = true},
  {.name = "Packed", .fused = true, .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedLong", .heads = 2, .keyHeads = 2, .queries = 200, .keys = 200, .size = 64, .fused = true, .queryStarts = {0, 140, 143, 210}, .isTiled = true},
  {.name = "PackedEmpty", .batch = 4, .queryStarts = {0, 0, 9, 9, 9}, .isTiled = true},
  {.name = "PackedAllEmpty", .queryStarts = {0, 0, 0, 0}, .isTiled = true},
  {.name = "PackedCross", .queries = 7, .queryStarts = {0, 7, 14, 16}, .keyStarts = {0, 3, 16, 20}, .isTiled = true},
  {.name = "PackedOneSided", .queryStarts = {0, 7, 7, 16}, .keyStarts = {0, 0, 9, 20}, .isTiled = true},
  {.name = "PackedGroupedCausal", .keyHeads = 2, .causal = true, .queryStarts = {0, 13, 14, 20}},
  {.name = "PackedAlibi", .causal = true, .alibi = true, .queryStarts = {0, 13, 14, 20}},
  {.name = "PackedBias", .queries = 16, .keys = 16, .bias = "hq", .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedBiasGrad", .queries = 16, .keys = 16, .bias = "hq", .biasGrad = true, .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedWide", .heads = 2, .keyHeads = 2, .queries = 140, .keys = 140, .size = 72, .bias = "hq", .biasGrad = true, .queryStarts = {0, 140, 143, 210}},
  {.name = "PackedWiderValues", .queries = 130, .keys = 130, .size = 24, .valueSize = 56, .dtype = DType::F16, .causal = true, .queryStarts = {0, 130, 130, 195}, .isTiled = true},
  {.name = "Short", .batch = 65, .isShort = true},
  {.name = "ShortWindows", .batch = 43, .heads = 3, .keyHeads = 3, .queries = 49, .keys = 49, .size = 32, .fused = true, .bias = "bhq", .biasGrad = true, .isShort = true},
  {.name = "ShortSharedBias", .batch = 301, .queries = 9, .keys = 5, .bias = "hq", .biasGrad = true, .isShort = true},
  {.name = "ShortWhole", .batch = 32, .queries = 64, .keys = 64, .size = 64, .dtype = DType::F16, .causal = true, .headsFirst = true, .isShort = true},
  {.name = "ShortCross", .batch = 32, .queries = 35, .keys = 18, .size = 24, .valueSize = 40, .causal = true, .bias = "q", .isShort = true},
  {.name = "ShortHalf", .batch = 32, .queries = 1, .keys = 33, .size = 16, .dtype = DType::F16, .isShort = true},
  {.name = "OneQueryAndKey", .queries = 1, .keys = 1, .fallback = true},
  {.name = "NoKeys", .keys = 0, .fallback = true},
  {.name = "NoQueries", .queries = 0, .fallback = true},
  {.name = "NoBatch", .batch = 0, .fallback = true},
  {.name = "AlibiNotCausal", .alibi = true, .keyLengths = {13, 1, 6}, .fallback = true},
  {.name = "OddHeadSize", .keyHeads = 2, .size = 5, .valueSize = 37, .causal = true, .fallback = true},
  {.name = "Float32", .dtype = DType::F32, .bias = "h", .biasGrad = true, .biasType = DType::F32, .queryStarts = {0, 13, 13, 20}, .fallback = true},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, AttentionTest,
                         testing::Combine(allDevices(),
                                          testing::ValuesIn(kCases)),
                         getTestName);

TEST(TiledAttentionTest, TakesTheLargestBiases) {
  if (!hasTiledKernels())
    GTEST_SKIP() << "there is no Hopper GPU";
  Case c{
      .queries = 70, .keys = 70, .bias = "hq", .queryStarts = {0, 70, 71, 140}};
  LibraryCalls calls(Target::Cuda);
  Layer layer(calls, c);
  auto fill = [&](int64_t query, int64_t begin, int64_t end, float bias) {
    for (int64_t key = begin; key < end; ++key)
      storeElement(c.biasType, layer.forward.bias.address, query * c.keys + key,
                   bias);
  };
  fill(1, 0, 66, -3e38F);
  fill(2, 0, 66, -INFINITY);
  fill(3, 0, 70, -3e38F);
  fill(4, 0, 70, -INFINITY);
  fill(5, 65, 66, 3e38F);
  calls.add(layer.forward);
  calls.expectSameAsReference(2e-2, "logSumExp");
}

TEST(CudaAttentionTest, NoPassFallsBackAloneWithDropout) {
  SKIP_WITHOUT(Target::Cuda);
  Case c{.queries = 16,
         .keys = 16,
         .bias = "hq",
         .biasGrad = true,
         .biasType = DType::F32,
         .dropout = 0.1};
  LibraryCalls calls(Target::Cuda);
  calls.add(Layer(calls, c).backward);
  EXPECT_THAT(calls.open()->call(kRunEntry, {}).status().message(),
              HasSubstr("a gradient of another type"));
}

/// cuDNN keeps the kernels of one plan for others that differ only in size.
TEST_P(AttentionSizesTest, MatchesTheReferenceAtEachSize) {
  auto [target, c] = GetParam();
  SKIP_WITHOUT(target);
  for (int32_t length : {40, 13, 64, 141, 72, 200}) {
    SCOPED_TRACE(length);
    c.queries = c.keys = length;
    c.batch = 2 + length % 3;
    if (!c.queryStarts.empty()) {
      c.queryStarts = {0};
      for (int32_t sequence = 1; sequence <= c.batch; ++sequence)
        c.queryStarts.push_back(c.queryStarts.back() + length / sequence);
    }
    expectSameAsReference(target, c);
  }
}

// clang-format off
static const std::vector<Case> kSizesCases = {
  {.name = "Plain", .heads = 2, .keyHeads = 2, .size = 16},
  {.name = "Alibi", .heads = 2, .keyHeads = 2, .size = 16, .causal = true, .alibi = true, .fused = true},
  {.name = "BiasGrad", .heads = 2, .keyHeads = 2, .size = 16, .bias = "hq", .biasGrad = true},
  {.name = "PackedBiasGrad", .heads = 2, .keyHeads = 2, .size = 16, .bias = "hq", .biasGrad = true, .queryStarts = {0}, .isTiled = true},
  {.name = "Packed", .heads = 2, .keyHeads = 1, .size = 16, .causal = true, .queryStarts = {0}},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, AttentionSizesTest,
                         testing::Combine(allDevices(),
                                          testing::ValuesIn(kSizesCases)),
                         getTestName);

/// With the identity as values and as the result's gradient, the result is the
/// matrix of dropped probabilities, and the values' gradient is its transpose.
TEST_P(AttentionDropoutTest, DrawsOneMaskForBothPassesOfACall) {
  auto [target, c] = GetParam();
  SKIP_WITHOUT(target);
  int64_t n = c.queries = c.keys = c.size;
  LibraryCalls calls(target);
  Layer layer(calls, c);
  auto forEachScore = [&](auto body) {
    for (int64_t i = 0; i < c.batch * c.heads * n * n; ++i) {
      int64_t query = i / (c.heads * n) % n, key = i % n;
      body(i, query, key, i + (key - query) * (c.heads * n - 1));
    }
  };
  forEachScore([&](int64_t i, int64_t query, int64_t key, int64_t) {
    storeElement(c.dtype, layer.forward.value.address, i, query == key);
    storeElement(c.dtype, layer.backward.resultGrad.address, i, query == key);
  });
  BoundAttention other = layer.forward;
  other.dropoutStream = 1;
  other.result.address =
      calls.unset("other", c.dtype, calls.tensors["result"].getNumElements());
  for (const BoundAttention &op : {layer.forward, other, layer.backward})
    calls.add(op);
  expectLibrary(calls, target, c);

  std::unique_ptr<Session> session = calls.open();
  auto read = [&](const char *name) {
    return widen(unwrap(session->readState(name)));
  };
  BoundAttention plain = layer.forward;
  plain.dropoutRatio = 0;
  runReference(plain);
  std::vector<float> probabilities = widen(calls.tensors["result"]);

  // For very few keys, cuDNN's draws in one call are not independent.
  uint64_t pooled = n < 16 ? 64 : 1;
  std::vector<std::vector<float>> results;
  double visible = 0, dropped = 0;
  for (uint64_t call = 0; call <= 3 * pooled; ++call) {
    session->setCallCount(call % (3 * pooled));
    unwrap(session->call(kRunEntry, {}));
    std::vector<float> result = results.emplace_back(read("result"));
    std::vector<float> valueGrad = read("valueGrad");
    int64_t wrong = 0;
    forEachScore([&](int64_t i, int64_t, int64_t, int64_t transposed) {
      float expected = result[i] == 0 ? 0 : probabilities[i] / (1 - c.dropout);
      visible += probabilities[i] != 0;
      dropped += probabilities[i] != 0 && result[i] == 0;
      for (float actual : {result[i], valueGrad[transposed]})
        wrong += !(std::abs(actual - expected) <= 0.03F * expected);
    });
    EXPECT_EQ(wrong, 0);
    // Each head of each sequence has a mask of its own.
    std::map<int64_t, std::vector<bool>> masks;
    forEachScore([&](int64_t i, int64_t, int64_t, int64_t) {
      masks[i / (c.heads * n * n) * c.heads + i / n % c.heads].push_back(
          result[i] == 0);
    });
    std::set<std::vector<bool>> distinct;
    for (auto &[head, mask] : masks)
      distinct.insert(mask);
    EXPECT_EQ(distinct.size(), masks.size());
    if ((call + 1) % pooled == 0) {
      EXPECT_NEAR(dropped / visible, c.dropout,
                  2 / std::sqrt(visible / pooled));
      visible = dropped = 0;
    }
    EXPECT_TRUE(read("other") != result);
  }
  EXPECT_TRUE(results[0] != results[1] && results[1] != results[2]);
  EXPECT_TRUE(results.back() == results[0]);
}

// clang-format off
static const std::vector<Case> kDropoutCases = {
  {.name = "Plain", .size = 64, .dropout = 0.25, .isTiled = true},
  {.name = "Small", .size = 8, .causal = true, .dropout = 0.5, .isTiled = true},
  {.name = "Medium", .size = 24, .causal = true, .dropout = 0.5, .isTiled = true},
  {.name = "AlibiLengths", .size = 40, .causal = true, .alibi = true, .keyLengths = {40, 9, 25}, .dropout = 0.1},
  {.name = "BiasGrad", .size = 64, .bias = "hq", .biasGrad = true, .keyLengths = {64, 9, 25}, .dropout = 0.1, .isTiled = true},
  {.name = "Packed", .size = 64, .queryStarts = {0, 64, 128, 192}, .dropout = 0.1, .isTiled = true},
  {.name = "OddHeadSize", .size = 13, .dropout = 0.25, .fallback = true},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, AttentionDropoutTest,
                         testing::Combine(allDevices(),
                                          testing::ValuesIn(kDropoutCases)),
                         getTestName);

namespace {
/// One head of one sequence, as dense matrices.
struct HeadView {
  using Matrix = std::vector<std::vector<double>>;

  int64_t locate(const BoundView &view, bool ofKeys, int64_t row) const {
    const std::vector<int32_t> &starts =
        ofKeys && !c.keyStarts.empty() ? c.keyStarts : c.queryStarts;
    row += starts.empty() ? 0 : starts[batch];
    return batch * view.strides[0] + head * view.strides[1] +
           row * view.strides[2];
  }

  int64_t count(bool ofKeys) const {
    const std::vector<int32_t> &starts =
        ofKeys && !c.keyStarts.empty() ? c.keyStarts : c.queryStarts;
    if (ofKeys && !c.keyLengths.empty())
      return c.keyLengths[batch];
    return starts.empty() ? (ofKeys ? c.keys : c.queries)
                          : starts[batch + 1] - starts[batch];
  }

  Matrix read(const std::vector<float> &all, const BoundView &view,
              bool ofKeys) const {
    Matrix rows;
    for (int64_t row = 0; row < count(ofKeys); ++row) {
      auto first = all.begin() + locate(view, ofKeys, row);
      rows.emplace_back(first, first + c.size);
    }
    return rows;
  }

  const Case &c;
  int64_t batch, head;
  /// Whether each query keeps each key.
  std::vector<std::vector<bool>> mask;
};
} // namespace

static double dot(const std::vector<double> &lhs,
                  const std::vector<double> &rhs) {
  return std::inner_product(lhs.begin(), lhs.end(), rhs.begin(), 0.0);
}

static void addScaled(std::vector<double> &sum, double factor,
                      const std::vector<double> &term) {
  for (size_t i = 0; i < sum.size(); ++i)
    sum[i] += factor * term[i];
}

/// Finds each head's mask, for as many keys at a time as a value has elements:
/// the values pick out their weights.
static void findMasks(Session &session, const LibraryCalls &calls,
                      const BoundAttention &op, std::vector<HeadView> &heads) {
  for (int64_t first = 0; first < op.keyLength; first += op.valueSize) {
    Tensor values = unwrap(session.readState("value"));
    for (const HeadView &head : heads)
      for (int64_t key = 0; key < head.count(true); ++key)
        for (int64_t i = 0; i < op.valueSize; ++i)
          storeElement(op.dtype, getAddress(values),
                       head.locate(op.value, true, key) + i, key == first + i);
    ASSERT_TRUE(session.writeState("value", values).ok());
    session.setCallCount(0);
    unwrap(session.call(kRunEntry, {}));
    std::vector<float> result = widen(unwrap(session.readState("result")));
    for (HeadView &head : heads) {
      head.mask.resize(head.count(false));
      for (size_t query = 0; auto &row : head.read(result, op.result, false)) {
        for (double weight : row)
          head.mask[query].push_back(weight != 0);
        ++query;
      }
    }
  }
  ASSERT_TRUE(session.writeState("value", calls.tensors.at("value")).ok());
  session.setCallCount(0);
}

TEST_P(AttentionMaskTest, AllResultsFollowFromOneMask) {
  auto [target, c] = GetParam();
  SKIP_WITHOUT(target);
  LibraryCalls calls(target);
  Layer layer(calls, c);
  const BoundAttention &op = layer.backward;
  calls.add(layer.forward);
  calls.add(layer.backward);
  expectLibrary(calls, target, c);
  std::vector<HeadView> heads;
  for (int64_t i = 0; i < c.batch * c.heads; ++i)
    heads.push_back({c, i / c.heads, i % c.heads});
  std::unique_ptr<Session> session = calls.open();
  findMasks(*session, calls, op, heads);
  unwrap(session->call(kRunEntry, {}));

  std::map<std::string, std::vector<float>> all;
  for (const auto &[name, tensor] : calls.tensors)
    if (tensor.getDType() != DType::I32)
      all[name] = widen(unwrap(session->readState(name)));
  std::vector<double> biasGrad(c.biasGrad ? all["biasGrad"].size() : 0);
  double visible = 0, dropped = 0;
  for (const HeadView &head : heads) {
    HeadView::Matrix queries = head.read(all["query"], op.query, false),
                     keys = head.read(all["key"], op.key, true),
                     values = head.read(all["value"], op.value, true),
                     grads = head.read(all["resultGrad"], op.resultGrad, false);
    HeadView::Matrix result(queries.size(), std::vector<double>(c.size)),
        queryGrad = result;
    HeadView::Matrix keyGrad(keys.size(), std::vector<double>(c.size)),
        valueGrad = keyGrad;
    for (size_t q = 0; q < queries.size(); ++q) {
      int64_t biasRow = head.batch * op.bias.strides[0] +
                        head.head * op.bias.strides[1] + q * op.bias.strides[2];
      std::vector<double> weights(c.causal ? std::min(q + 1, keys.size())
                                           : keys.size()),
          kept = weights;
      for (size_t k = 0; k < weights.size(); ++k)
        weights[k] = std::exp(op.scale * dot(queries[q], keys[k]) +
                              (c.bias ? all["bias"][biasRow + k] : 0));
      double total = std::reduce(weights.begin(), weights.end());
      for (size_t k = 0; k < weights.size(); ++k) {
        weights[k] /= total;
        kept[k] = head.mask[q][k] ? weights[k] / (1 - c.dropout) : 0;
        addScaled(result[q], kept[k], values[k]);
        addScaled(valueGrad[k], kept[k], grads[q]);
        ++visible;
        dropped += !head.mask[q][k];
      }
      double mean = dot(grads[q], result[q]);
      for (size_t k = 0; k < weights.size(); ++k) {
        double scoreGrad =
            kept[k] * dot(grads[q], values[k]) - weights[k] * mean;
        addScaled(queryGrad[q], op.scale * scoreGrad, keys[k]);
        addScaled(keyGrad[k], op.scale * scoreGrad, queries[q]);
        if (c.biasGrad)
          biasGrad[biasRow + k] += scoreGrad;
      }
    }
    auto expectRows = [&](const char *name, const BoundView &view, bool ofKeys,
                          const HeadView::Matrix &expected) {
      HeadView::Matrix errors = head.read(all[name], view, ofKeys);
      double worst = 0, largest = 1;
      for (size_t row = 0; row < errors.size(); ++row) {
        addScaled(errors[row], -1, expected[row]);
        // NaN stays.
        double error = dot(errors[row], errors[row]);
        worst = error > worst || std::isnan(error) ? error : worst;
        largest = std::max(largest, dot(expected[row], expected[row]));
      }
      EXPECT_LT(std::sqrt(worst / largest), 2e-2)
          << name << " of sequence " << head.batch << ", head " << head.head;
    };
    expectRows("result", op.result, false, result);
    expectRows("queryGrad", op.queryGrad, false, queryGrad);
    expectRows("keyGrad", op.keyGrad, true, keyGrad);
    expectRows("valueGrad", op.valueGrad, true, valueGrad);
  }
  if (c.biasGrad)
    EXPECT_THAT(
        all["biasGrad"],
        Pointwise(FloatNear(2e-2 * std::ranges::max(biasGrad)),
                  std::vector<float>(biasGrad.begin(), biasGrad.end())));
  EXPECT_NEAR(dropped / visible, c.dropout, 2 / std::sqrt(visible));
}

// clang-format off
static const std::vector<Case> kMaskCases = {
  {.name = "Long", .batch = 1, .heads = 2, .keyHeads = 2, .queries = 300, .keys = 300, .size = 64, .dropout = 0.1, .isTiled = true},
  {.name = "Causal", .batch = 2, .heads = 1, .keyHeads = 1, .queries = 270, .keys = 270, .size = 40, .causal = true, .headsFirst = true, .dropout = 0.5, .isTiled = true},
  {.name = "FewerQueriesCausal", .batch = 1, .heads = 1, .keyHeads = 1, .queries = 70, .keys = 290, .size = 64, .causal = true, .dropout = 0.2, .isTiled = true},
  {.name = "HalfLengths", .heads = 2, .keyHeads = 2, .queries = 33, .keys = 140, .size = 16, .dtype = DType::F16, .keyLengths = {140, 1, 65}, .dropout = 0.25, .isTiled = true},
  {.name = "PackedCross", .heads = 2, .keyHeads = 2, .queries = 160, .keys = 200, .size = 64, .queryStarts = {0, 129, 130, 290}, .keyStarts = {0, 64, 264, 271}, .dropout = 0.1, .isTiled = true},
  {.name = "PackedOneSided", .heads = 1, .keyHeads = 1, .queries = 70, .keys = 70, .size = 32, .queryStarts = {0, 70, 70, 99}, .keyStarts = {0, 0, 66, 100}, .dropout = 0.1, .isTiled = true},
  {.name = "MostDropped", .heads = 1, .keyHeads = 1, .queries = 65, .keys = 128, .size = 64, .dropout = 0.9, .isTiled = true},
  {.name = "BiasGradPacked", .heads = 2, .keyHeads = 2, .queries = 141, .keys = 141, .size = 64, .bias = "hq", .biasGrad = true, .queryStarts = {0, 141, 144, 240}, .dropout = 0.1, .isTiled = true},
  {.name = "BiasGradCausal", .batch = 2, .heads = 2, .keyHeads = 2, .queries = 200, .keys = 130, .size = 64, .dtype = DType::F16, .causal = true, .bias = "q", .biasGrad = true, .biasType = DType::F16, .dropout = 0.1, .isTiled = true},
  {.name = "Bias", .batch = 1, .heads = 2, .keyHeads = 2, .queries = 40, .keys = 150, .size = 32, .bias = "bhq", .dropout = 0.1, .isTiled = true},
  {.name = "BiasOfEachSequence", .batch = 2, .heads = 1, .keyHeads = 1, .queries = 80, .keys = 80, .size = 64, .bias = "bhq", .dropout = 0.1},
  {.name = "WideHeads", .batch = 1, .heads = 2, .keyHeads = 2, .queries = 150, .keys = 150, .size = 128, .dropout = 0.1},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, AttentionMaskTest,
                         testing::Combine(allDevices(),
                                          testing::ValuesIn(kMaskCases)),
                         getTestName);
