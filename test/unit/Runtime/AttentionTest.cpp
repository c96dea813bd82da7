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

static void expectLibrary(const LibraryCalls &calls, Target target,
                          const Case &c) {
  if (target != Target::Cuda)
    return;
  if (c.fallback)
    EXPECT_THAT(calls.getProfileNames(), HasSubstr("fallback"));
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
  {.name = "Packed", .fused = true, .queryStarts = {0, 13, 14, 20}},
  {.name = "PackedLong", .heads = 2, .keyHeads = 2, .queries = 200, .keys = 200, .size = 64, .fused = true, .queryStarts = {0, 140, 143, 210}},
  {.name = "PackedEmpty", .batch = 4, .queryStarts = {0, 0, 9, 9, 9}},
  {.name = "PackedAllEmpty", .queryStarts = {0, 0, 0, 0}},
  {.name = "PackedCross", .queries = 7, .queryStarts = {0, 7, 14, 16}, .keyStarts = {0, 3, 16, 20}},
  {.name = "PackedOneSided", .queryStarts = {0, 7, 7, 16}, .keyStarts = {0, 0, 9, 20}},
  {.name = "PackedGroupedCausal", .keyHeads = 2, .causal = true, .queryStarts = {0, 13, 14, 20}},
  {.name = "PackedAlibi", .causal = true, .alibi = true, .queryStarts = {0, 13, 14, 20}},
  {.name = "PackedBias", .queries = 16, .keys = 16, .bias = "hq", .queryStarts = {0, 13, 14, 20}},
  {.name = "PackedBiasGrad", .queries = 16, .keys = 16, .bias = "hq", .biasGrad = true, .queryStarts = {0, 13, 14, 20}},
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
  {.name = "Plain", .size = 64, .dropout = 0.25},
  {.name = "Small", .size = 8, .causal = true, .dropout = 0.5},
  {.name = "Medium", .size = 24, .causal = true, .dropout = 0.5},
  {.name = "AlibiLengths", .size = 40, .causal = true, .alibi = true, .keyLengths = {40, 9, 25}, .dropout = 0.1},
  {.name = "BiasGrad", .size = 64, .bias = "hq", .biasGrad = true, .keyLengths = {64, 9, 25}, .dropout = 0.1},
  {.name = "Packed", .size = 64, .queryStarts = {0, 64, 128, 192}, .dropout = 0.1},
  {.name = "OddHeadSize", .size = 13, .dropout = 0.25, .fallback = true},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, AttentionDropoutTest,
                         testing::Combine(allDevices(),
                                          testing::ValuesIn(kDropoutCases)),
                         getTestName);
