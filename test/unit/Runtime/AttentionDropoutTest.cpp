// Attention with dropout, whose masks are each device's own: their rate, and
// that both passes have the same.

#include "AttentionLayer.h"

#include <numeric>

using namespace headwater;
using namespace headwater::test;
using namespace headwater::test::attention;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

namespace {
class AttentionDropoutTest : public OnDevices {};
class AttentionMaskTest : public OnDevices {};
} // namespace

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
  {.name = "AlibiLengths", .size = 40, .causal = true, .alibi = true, .keyLengths = {40, 9, 25}, .dropout = 0.1, .isTiled = true},
  {.name = "BiasGrad", .size = 64, .bias = "hq", .biasGrad = true, .keyLengths = {64, 9, 25}, .dropout = 0.1, .isTiled = true},
  {.name = "Packed", .size = 64, .queryStarts = {0, 64, 128, 192}, .dropout = 0.1, .isTiled = true},
  {.name = "Window", .size = 64, .causal = true, .before = 9, .dropout = 0.25},
  {.name = "WindowPacked", .size = 64, .before = 9, .after = 20, .queryStarts = {0, 64, 128, 192}, .dropout = 0.1},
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
    int64_t owner = ofKeys ? head / (c.heads / c.keyHeads) : head;
    return batch * view.strides[0] + owner * view.strides[1] +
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
  // These are summed over a group of heads.
  HeadView::Matrix keyGrad, valueGrad;
  int64_t groupSize = c.heads / c.keyHeads;
  for (const HeadView &head : heads) {
    HeadView::Matrix queries = head.read(all["query"], op.query, false),
                     keys = head.read(all["key"], op.key, true),
                     values = head.read(all["value"], op.value, true),
                     grads = head.read(all["resultGrad"], op.resultGrad, false);
    HeadView::Matrix result(queries.size(), std::vector<double>(c.size)),
        queryGrad = result;
    if (head.head % groupSize == 0)
      keyGrad = valueGrad =
          HeadView::Matrix(keys.size(), std::vector<double>(c.size));
    for (size_t q = 0; q < queries.size(); ++q) {
      int64_t biasRow = head.batch * op.bias.strides[0] +
                        head.head * op.bias.strides[1] + q * op.bias.strides[2];
      std::vector<double> weights(c.causal ? std::min(q + 1, keys.size())
                                           : keys.size()),
          kept = weights;
      double slope = c.alibi ? op.alibiSlopes[head.head] : 0;
      for (size_t k = 0; k < weights.size(); ++k)
        weights[k] = std::exp(op.scale * dot(queries[q], keys[k]) -
                              slope * static_cast<double>(q - k) +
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
    if ((head.head + 1) % groupSize != 0)
      continue;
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
  {.name = "ManyHeads", .batch = 128, .queries = 5, .keys = 133, .size = 32, .dropout = 0.1, .isTiled = true},
  {.name = "ManyWideHeads", .batch = 128, .queries = 5, .keys = 70, .size = 64, .dropout = 0.1, .isTiled = true},
  {.name = "Alibi", .batch = 1, .heads = 2, .keyHeads = 2, .queries = 200, .keys = 200, .size = 64, .causal = true, .alibi = true, .dropout = 0.1, .isTiled = true},
  {.name = "Grouped", .batch = 2, .keyHeads = 2, .queries = 130, .keys = 130, .size = 64, .causal = true, .dropout = 0.1, .isTiled = true},
  {.name = "MostDropped", .heads = 1, .keyHeads = 1, .queries = 65, .keys = 128, .size = 64, .dropout = 0.9, .isTiled = true},
  {.name = "BiasGradPacked", .heads = 2, .keyHeads = 2, .queries = 141, .keys = 141, .size = 64, .bias = "hq", .biasGrad = true, .queryStarts = {0, 141, 144, 240}, .dropout = 0.1, .isTiled = true},
  {.name = "BiasGradCausal", .batch = 2, .heads = 2, .keyHeads = 2, .queries = 200, .keys = 130, .size = 64, .dtype = DType::F16, .causal = true, .bias = "q", .biasGrad = true, .biasType = DType::F16, .dropout = 0.1, .isTiled = true},
  {.name = "Bias", .batch = 1, .heads = 2, .keyHeads = 2, .queries = 40, .keys = 150, .size = 32, .bias = "bhq", .dropout = 0.1, .isTiled = true},
  {.name = "BiasOfEachSequence", .batch = 2, .heads = 1, .keyHeads = 1, .queries = 80, .keys = 80, .size = 64, .bias = "bhq", .dropout = 0.1},
  {.name = "BiasGradOfEachSequence", .batch = 2, .heads = 2, .keyHeads = 2, .queries = 256, .keys = 256, .size = 64, .bias = "bhq", .biasGrad = true, .dropout = 0.1},
  {.name = "BiasGradOneQuery", .queries = 1, .keys = 512, .size = 64, .bias = "bhq", .biasGrad = true, .dropout = 0.1, .fallback = true},
  {.name = "BiasOneQuery", .queries = 1, .keys = 512, .size = 64, .bias = "bhq", .dropout = 0.1, .fallback = true},
  {.name = "WideHeadsOneQuery", .queries = 1, .keys = 512, .size = 128, .dropout = 0.1, .fallback = true},
  {.name = "WideHeadsTwoQueries", .queries = 2, .keys = 512, .size = 128, .keyLengths = {512, 64, 200}, .dropout = 0.1},
  {.name = "WideHeadsHalfTile", .batch = 1, .queries = 70, .keys = 192, .size = 128, .dropout = 0.1},
  {.name = "WideHeadsPacked", .heads = 2, .keyHeads = 2, .queries = 3, .keys = 200, .size = 128, .queryStarts = {0, 1, 4, 5}, .keyStarts = {0, 64, 264, 271}, .dropout = 0.1},
  {.name = "BiasGradTwoQueries", .queries = 2, .keys = 512, .size = 64, .bias = "bhq", .biasGrad = true, .dropout = 0.1},
  {.name = "WideHeads", .batch = 1, .heads = 2, .keyHeads = 2, .queries = 150, .keys = 150, .size = 128, .dropout = 0.1},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, AttentionMaskTest,
                         testing::Combine(allDevices(),
                                          testing::ValuesIn(kMaskCases)),
                         getTestName);
