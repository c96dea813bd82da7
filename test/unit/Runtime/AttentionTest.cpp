// Each device's attention against the reference loops.

#include "AttentionLayer.h"

using namespace headwater;
using namespace headwater::test;
using namespace headwater::test::attention;

namespace {
class AttentionTest : public OnDevices {};
class AttentionSizesTest : public OnDevices {};
} // namespace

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
  {.name = "BiasGradHalfTile", .queries = 70, .keys = 192, .bias = "hq", .biasGrad = true},
  {.name = "BiasGradFull", .queries = 16, .keys = 16, .bias = "bhq", .biasGrad = true},
  {.name = "BiasGradOneQuery", .queries = 1, .keys = 512, .size = 64, .bias = "bhq", .biasGrad = true},
  {.name = "BiasOneQuery", .queries = 1, .keys = 512, .size = 64, .bias = "bhq"},
  {.name = "BiasGradOverHeads", .queries = 16, .keys = 16, .bias = "bq", .biasGrad = true},
  {.name = "BiasGradOverBoth", .queries = 16, .keys = 16, .bias = "q", .biasGrad = true},
  {.name = "BiasGradOverQueries", .queries = 16, .keys = 16, .bias = "b", .biasGrad = true, .fallback = true},
  {.name = "BiasGradFloat32", .queries = 16, .keys = 16, .bias = "hq", .biasGrad = true, .biasType = DType::F32, .fallback = true},
  {.name = "Packed", .fused = true, .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedLong", .heads = 2, .keyHeads = 2, .queries = 200, .keys = 200, .size = 64, .fused = true, .queryStarts = {0, 140, 143, 210}, .isTiled = true},
  {.name = "PackedManyTiles", .heads = 2, .keyHeads = 2, .queries = 900, .keys = 270, .size = 16, .queryStarts = {0, 900, 1157, 1700}, .keyStarts = {0, 270, 270, 300}, .isTiled = true},
  {.name = "PackedCausalManyHeads", .heads = 31, .keyHeads = 31, .queries = 260, .keys = 260, .size = 8, .causal = true, .queryStarts = {0, 260, 263, 270}, .isTiled = true},
  {.name = "PackedEmpty", .batch = 4, .queryStarts = {0, 0, 9, 9, 9}, .isTiled = true},
  {.name = "PackedAllEmpty", .queryStarts = {0, 0, 0, 0}, .isTiled = true},
  {.name = "PackedCross", .queries = 7, .queryStarts = {0, 7, 14, 16}, .keyStarts = {0, 3, 16, 20}, .isTiled = true},
  {.name = "PackedOneSided", .queryStarts = {0, 7, 7, 16}, .keyStarts = {0, 0, 9, 20}, .isTiled = true},
  {.name = "PackedGroupedCausal", .keyHeads = 2, .causal = true, .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedSparse", .batch = 8, .keyHeads = 2, .queries = 256, .keys = 256, .size = 128, .causal = true, .queryStarts = {0, 1, 140, 143, 210, 215, 215, 215, 215}},
  {.name = "PackedSparseWindow", .batch = 8, .keyHeads = 1, .queries = 256, .keys = 256, .size = 64, .causal = true, .before = 33, .queryStarts = {0, 1, 140, 143, 210, 215, 215, 215, 215}},
  {.name = "PackedSparseFusedGrouped", .batch = 8, .keyHeads = 2, .queries = 256, .keys = 256, .size = 64, .causal = true, .fused = true, .queryStarts = {0, 1, 140, 143, 210, 215, 215, 215, 215}, .isTiled = true},
  {.name = "PackedFusedGrouped", .keyHeads = 2, .size = 16, .fused = true, .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedLongGroups", .heads = 6, .keyHeads = 2, .queries = 200, .keys = 300, .size = 64, .valueSize = 24, .dtype = DType::F16, .queryStarts = {0, 200, 200, 330}, .keyStarts = {0, 300, 310, 375}, .isTiled = true},
  {.name = "PackedWideGroups", .keyHeads = 2, .size = 128, .causal = true, .fused = true, .queryStarts = {0, 13, 14, 20}},
  {.name = "PackedLatent", .batch = 8, .heads = 2, .keyHeads = 2, .queries = 256, .keys = 256, .size = 192, .valueSize = 128, .causal = true, .queryStarts = {0, 1, 140, 143, 210, 215, 215, 215, 215}},
  {.name = "Latent", .heads = 2, .keyHeads = 2, .queries = 150, .keys = 150, .size = 192, .valueSize = 128, .causal = true},
  {.name = "LatentBias", .heads = 2, .keyHeads = 2, .queries = 150, .keys = 144, .size = 192, .valueSize = 128, .bias = "hq", .biasGrad = true},
  {.name = "PackedAlibi", .causal = true, .alibi = true, .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedAlibiLong", .heads = 2, .keyHeads = 2, .queries = 300, .keys = 300, .size = 64, .dtype = DType::F16, .causal = true, .alibi = true, .queryStarts = {0, 300, 303, 370}, .isTiled = true},
  {.name = "PackedAlibiGrouped", .keyHeads = 2, .causal = true, .alibi = true, .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedWidth32", .heads = 2, .keyHeads = 2, .queries = 200, .keys = 200, .size = 32, .dtype = DType::F16, .queryStarts = {0, 140, 143, 210}, .isTiled = true},
  {.name = "PackedWidth40", .heads = 2, .keyHeads = 2, .queries = 200, .keys = 200, .size = 40, .valueSize = 24, .causal = true, .queryStarts = {0, 140, 143, 210}, .isTiled = true},
  {.name = "PackedBias", .queries = 16, .keys = 16, .bias = "hq", .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedBiasGrad", .queries = 16, .keys = 16, .bias = "hq", .biasGrad = true, .queryStarts = {0, 13, 14, 20}, .isTiled = true},
  {.name = "PackedWide", .heads = 2, .keyHeads = 2, .queries = 140, .keys = 140, .size = 72, .bias = "hq", .biasGrad = true, .queryStarts = {0, 140, 143, 210}},
  {.name = "PackedWiderValues", .queries = 130, .keys = 130, .size = 24, .valueSize = 56, .dtype = DType::F16, .causal = true, .queryStarts = {0, 130, 130, 195}, .isTiled = true},
  {.name = "WindowOfOne", .causal = true, .before = 1},
  {.name = "WindowCausal", .batch = 1, .heads = 2, .keyHeads = 1, .queries = 450, .keys = 450, .size = 128, .causal = true, .before = 100},
  {.name = "WindowOfTiles", .batch = 1, .heads = 2, .keyHeads = 2, .queries = 512, .keys = 512, .size = 64, .dtype = DType::F16, .causal = true, .before = 128, .fused = true},
  {.name = "WindowLargeHeads", .batch = 2, .heads = 2, .keyHeads = 1, .queries = 300, .keys = 300, .size = 256, .causal = true, .before = 70, .keyLengths = {300, 231}},
  {.name = "WindowBothSides", .batch = 2, .heads = 2, .keyHeads = 2, .queries = 448, .keys = 448, .size = 64, .before = 65, .after = 65},
  {.name = "WindowLengths", .batch = 2, .heads = 2, .keyHeads = 2, .queries = 300, .keys = 300, .size = 32, .before = 130, .after = 7, .keyLengths = {300, 171}},
  {.name = "WindowOnlyBefore", .batch = 1, .queries = 299, .keys = 300, .before = 40},
  {.name = "WindowOnlyAfter", .batch = 1, .queries = 300, .keys = 300, .after = 17},
  {.name = "WindowShort", .batch = 40, .before = 3, .after = 4},
  {.name = "WindowBiasGrad", .batch = 2, .heads = 2, .keyHeads = 2, .queries = 400, .keys = 400, .before = 20, .after = 30, .bias = "hq", .biasGrad = true},
  {.name = "WindowPacked", .heads = 2, .keyHeads = 2, .queries = 448, .keys = 448, .size = 64, .before = 65, .after = 65, .fused = true, .queryStarts = {0, 440, 443, 650}},
  {.name = "WindowPackedCausal", .heads = 2, .keyHeads = 1, .queries = 320, .keys = 320, .size = 256, .causal = true, .before = 33, .keyLengths = {300, 1, 130}, .queryStarts = {0, 301, 302, 440}},
  {.name = "WindowOddHeads", .size = 5, .before = 3, .after = 4, .bias = "hq", .biasGrad = true, .fallback = true},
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

class LowScoresTest : public OnDevices {};

/// The weight of a key beyond the end, were it computed, would be infinite.
TEST_P(LowScoresTest, GiveFiniteGradients) {
  auto [target, c] = GetParam();
  SKIP_WITHOUT(target);
  LibraryCalls calls(target);
  Layer layer(calls, c);
  // The first elements of each head add about -120 to every score.
  auto setFirstElements = [&](const std::string &name, float value) {
    const Tensor &tensor = calls.tensors.at(name);
    for (int64_t i = 0; i < tensor.getNumElements(); i += c.size)
      storeElement(c.dtype, getAddress(tensor), i, value);
  };
  setFirstElements("query", -30 / layer.forward.scale);
  setFirstElements("key", 4);
  calls.add(layer.forward);
  calls.add(layer.backward);
  expectLibrary(calls, target, c);
  std::unique_ptr<Session> session = calls.open();
  unwrap(session->call(kRunEntry, {}));
  for (const char *name : {"queryGrad", "keyGrad", "valueGrad"})
    EXPECT_TRUE(std::ranges::all_of(widen(unwrap(session->readState(name))),
                                    [](float x) { return std::isfinite(x); }))
        << name;
}

// clang-format off
static const std::vector<Case> kLowCases = {
  {.name = "Odd", .queries = 70, .keys = 77, .size = 64},
  {.name = "HalfTile", .queries = 192, .keys = 192, .size = 64},
  {.name = "HalfTileCausal", .queries = 192, .keys = 192, .size = 64, .causal = true},
  {.name = "HalfTileOfQueries", .queries = 64, .keys = 128, .size = 64},
  {.name = "OneQuery", .queries = 1, .keys = 128, .size = 64},
  {.name = "TwoQueries", .queries = 2, .keys = 128, .size = 64},
  {.name = "Lengths", .queries = 192, .keys = 192, .size = 128, .keyLengths = {64, 192, 70}},
  {.name = "Causal", .queries = 130, .keys = 130, .size = 64, .causal = true},
  {.name = "Window", .queries = 448, .keys = 448, .size = 64, .before = 65, .after = 65},
  {.name = "WindowCausal", .queries = 448, .keys = 448, .size = 128, .causal = true, .before = 30},
  {.name = "Bias", .queries = 192, .keys = 192, .size = 64, .bias = "hq"},
  {.name = "Packed", .queries = 70, .keys = 70, .size = 64, .queryStarts = {0, 70, 71, 135}, .isTiled = true},
  {.name = "Dropout", .queries = 70, .keys = 77, .size = 64, .keyLengths = {64, 77, 3}, .dropout = 0.1, .isTiled = true},
  {.name = "Short", .batch = 32, .queries = 49, .keys = 49, .size = 32, .isShort = true},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, LowScoresTest,
                         testing::Combine(allDevices(),
                                          testing::ValuesIn(kLowCases)),
                         getTestName);

TEST(TiledAttentionTest, TakesTheLargestBiases) {
  if (!hasHopper())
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
  // Later scores that are a little larger, and much larger, in other warps.
  fill(20, 64, 70, 4);
  fill(40, 64, 70, 90);
  calls.add(layer.forward);
  calls.expectSameAsReference(2e-2, "logSumExp");
}

/// The reference is slow, so these are not run on the devices that use it.
// clang-format off
static const std::vector<Case> kManyHeadsCases = {
  {.name = "Plain", .batch = 128, .queries = 67, .keys = 133, .isTiledBackward = true},
  {.name = "Causal", .batch = 128, .queries = 197, .keys = 197, .dtype = DType::F16, .causal = true, .fused = true, .isTiledBackward = true},
  {.name = "FewerQueriesCausal", .batch = 128, .queries = 20, .keys = 256, .size = 16, .causal = true, .isTiledBackward = true},
  {.name = "Width40", .batch = 128, .queries = 66, .keys = 130, .size = 40, .isTiled = true},
  {.name = "Width64", .batch = 128, .queries = 30, .keys = 130, .size = 48, .isTiledBackward = true},
  {.name = "WholeAlibi", .batch = 128, .queries = 30, .keys = 70, .causal = true, .alibi = true, .isTiledBackward = true},
  {.name = "ManyNarrow", .heads = 44, .keyHeads = 44, .queries = 140, .keys = 270, .size = 40, .keyLengths = {270, 1, 129}, .isTiled = true},
  {.name = "ManyAlibi", .heads = 44, .keyHeads = 44, .queries = 200, .keys = 200, .causal = true, .alibi = true, .keyLengths = {200, 1, 129}, .isTiled = true},
  {.name = "ManyBiasedOdd", .batch = 11, .heads = 12, .keyHeads = 12, .queries = 133, .keys = 133, .size = 16, .bias = "hq", .biasGrad = true, .isTiled = true},
  {.name = "ManyBiasedCausal", .batch = 11, .heads = 12, .keyHeads = 12, .queries = 136, .keys = 136, .causal = true, .bias = "q", .isTiledBackward = true},
  {.name = "WholeBiased", .batch = 128, .queries = 30, .keys = 72, .bias = "hq", .biasGrad = true, .keyLengths = std::vector<int32_t>(128, 70), .isTiledBackward = true},
  {.name = "ManyGrouped", .heads = 44, .keyHeads = 4, .queries = 140, .keys = 140, .size = 48, .causal = true, .keyLengths = {140, 1, 129}, .isTiledBackward = true},
  {.name = "WholeGrouped", .batch = 128, .keyHeads = 1, .queries = 30, .keys = 72, .bias = "hq", .biasGrad = true, .isTiledBackward = true},
  {.name = "ManyCausal", .heads = 44, .keyHeads = 44, .queries = 140, .keys = 140, .size = 48, .causal = true, .isTiledBackward = true},
  {.name = "Lengths", .batch = 4, .heads = 128, .keyHeads = 128, .queries = 130, .keys = 200, .keyLengths = {200, 1, 128, 129}, .isTiledBackward = true},
  {.name = "PackedBiasGrad", .batch = 4, .heads = 128, .keyHeads = 128, .queries = 140, .keys = 140, .bias = "hq", .biasGrad = true, .queryStarts = {0, 140, 143, 143, 150}, .keyStarts = {0, 135, 135, 140, 280}, .isTiled = true},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(ManyHeads, AttentionTest,
                         testing::Combine(testing::Values(Target::Cuda),
                                          testing::ValuesIn(kManyHeadsCases)),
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
  {.name = "PackedBiasGrad", .heads = 2, .keyHeads = 2, .size = 16, .bias = "hq", .biasGrad = true, .queryStarts = {0}, .isTiled = true},
  {.name = "Packed", .heads = 2, .keyHeads = 1, .size = 16, .causal = true, .queryStarts = {0}, .isTiled = true},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, AttentionSizesTest,
                         testing::Combine(allDevices(),
                                          testing::ValuesIn(kSizesCases)),
                         getTestName);
