// The backward pass of TiledAttention.cuh. With weights P, kept weights M and
// G = dO . V^T, the scores' gradient is (M * G - P * mean) / keptShare, where
// mean = keptShare * sum(dO * O).

#include "TiledAttention.cuh"

using namespace headwater::cuda;
using Parameters = TiledAttentionParameters;

/// The notes of a head's tiles. A packed sequence has as many as it needs.
DEVICE TileNotes *getNotes(const Parameters &p, const Head &head) {
  uint32_t first = head.p.sequences.queryStarts
                       ? head.firstQuery / kTile + head.batch
                       : head.batch * p.queryTiles;
  return &at<TileNotes>(p.notes, int64_t{head.head} * p.notesPerHead + first);
}

/// A block starts the notes of a tile of queries.
template <FloatType Type>
DEVICE void startNotes(const Parameters &parameters, uint32_t block) {
  using Halves = Half<Type> __attribute__((ext_vector_type(8)));
  const AttentionParameters &p = parameters.attention;
  Head head(parameters, block / parameters.queryTiles);
  int query = block % parameters.queryTiles * kTile;
  if (query >= head.queryCount)
    return;
  TileNotes &notes = getNotes(parameters, head)[query / kTile];
  Rows results = head.ofQueries(p.result, p.valueSize),
       grads = head.ofQueries(p.resultGrad, p.valueSize);
  int row = getThreadInBlock() / 4, position = query + row;
  Vector result[2] = {}, grad[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (int vector = 4 * i + getLane() % 4; results.has(position, vector)) {
      result[i] = results.at(query, row, vector);
      grad[i] = grads.at(query, row, vector);
    }
  // A spare row, or one that saw no key, gets weights of zero.
  float logSumExp = position < head.queryCount
                        ? getLogSumExp(p, {head.batch, head.head}, position)
                        : -kInfinity;
#pragma unroll
  for (int i = 0; i < kTile * kTile / 4; i += kTiledThreads)
    reinterpret_cast<Floats *>(
        notes.queryGrad.elements)[i + getThreadInBlock()] = 0;

  float sum = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i)
    sum +=
        static_cast<float>(__builtin_bit_cast(Halves, result[i / 8])[i % 8]) *
        static_cast<float>(__builtin_bit_cast(Halves, grad[i / 8])[i % 8]);
  sum = sumRow(sum);
  if (getLane() % 4 == 0) {
    float *pair = notes.statistics + row / 2 * 4 + row % 2;
    pair[0] = logSumExp == -kInfinity ? -kInfinity : -logSumExp * kLog2E;
    pair[2] = -sum * parameters.keptShare;
  }
}

template <FloatType Type, bool Biased>
DEVICE void start(const Parameters &p) {
  uint32_t biasBlocks = Biased ? countPairs(BiasTask::countAll(p)) : 0;
  if (getBlock() < biasBlocks)
    arrangeBias<Type, /*Transposed=*/true>(p);
  else
    startNotes<Type>(p, getBlock() - biasBlocks);
}

/// A block takes two tiles of keys through their queries. Its scores are
/// transposed, so that a group's rows are its keys.
template <FloatType Type, bool Biased>
DEVICE void differentiate(const Parameters &parameters) {
  // Half a tile of queries at a time leaves registers for a second block.
  constexpr int kSlice = kTile / 2,
                kStatisticsBytes = sizeof(TileNotes::statistics);
  const AttentionParameters &p = parameters.attention;
  uint32_t pairs = countPairs(parameters.keyTiles);
  Head head(parameters, getBlock() / pairs);
  int firstKey = getBlock() % pairs * 2 * kTile;
  if (firstKey >= head.keyCount)
    return;

  TileNotes *notes = getNotes(parameters, head);
  Tile keys = getFirstTile(), values = keys + 2;
  // Each of two stages has queries, their results' gradient, and two tiles of
  // the scores' gradient.
  auto getStage = [&](unsigned query) {
    return values + (2 + query / kTile % 2 * 4);
  };
  auto getStatistics = [&](unsigned query) {
    return (values + 10).address + query / kTile % 2 * kStatisticsBytes;
  };
  Rows queryRows = head.ofQueries(p.query, p.headSize),
       gradRows = head.ofQueries(p.resultGrad, p.valueSize);
  auto fetchQueries = [&](unsigned query) INLINED {
    fetch(getStage(query), queryRows, query);
    fetch(getStage(query) + 1, gradRows, query);
    if (unsigned thread = getThreadInBlock();
        thread < kStatisticsBytes / sizeof(Vector))
      fetchVector(getStatistics(query) + thread * sizeof(Vector),
                  notes[query / kTile].statistics + 4 * thread, true);
  };

  int begin = p.causal ? firstKey : 0, end = head.queryCount;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    fetch(keys + i, head.ofKeys(p.key, p.headSize), firstKey + i * kTile);
    fetch(values + i, head.ofKeys(p.value, p.valueSize), firstKey + i * kTile);
  }
  if (begin < end)
    fetchQueries(begin);

  int group = getGroup(), key = firstKey + group * kTile;
  float scale = p.scale * kLog2E;
  Dropout dropout(parameters, head);
  Strip<kTile> keyGrad, valueGrad;

  auto addQueryGrad = [&](unsigned query) INLINED {
    Strip<kTile> sum;
    beginProducts(sum);
    addMixedByColumns<Type>(sum, getStage(query) + 2, keys);
    commitProducts();
    awaitProducts(sum);
    if (head.seesAny(query, firstKey + kTile)) {
      beginProducts(sum);
      addMixedByColumns<Type>(sum, getStage(query) + 3, keys + 1);
      commitProducts();
      awaitProducts(sum);
    }
    addStrip(notes[query / kTile].queryGrad, 0, sum);
  };

  auto addSlice = [&](int query, int offset) INLINED {
    Tile queries = getStage(query), resultGrad = queries + 1;
    Strip<kSlice> scores, grads;
    Squares levels[kSlice / 16] = {};
    auto drawLevels = [&]() INLINED {
      if (!dropout.isOn())
        return;
#pragma unroll
      for (int k = 0; k < kSlice; k += 16)
        levels[k / 16] =
            dropout.drawTransposed(query + offset + k, key + getFirstRow());
    };
    if constexpr (Biased) {
      scores = loadStrip<kSlice>(
          getBiasTile(parameters, parameters.biasTiles, head, query, key),
          offset);
      drawLevels();
      beginProducts(scores);
    } else {
      beginProducts();
    }
    multiplyRows<Type, /*Adds=*/Biased>(scores, keys + group, queries, offset);
    multiplyRows<Type, /*Adds=*/false>(grads, values + group, resultGrad,
                                       offset);
    commitProducts();
    if constexpr (!Biased)
      drawLevels();
    awaitProducts(scores, grads);

    if (!head.seesAll(query + offset, key))
      forEachElement<kSlice>([&](int part, int i) {
        if (8 * part + i % 2 < head.countBlind(key + getRowOf(i)) - query -
                                   offset - getColumnOf(0, 0))
          scores.parts[part][i] = -kInfinity;
      });
#pragma unroll
    for (int part = 0; part < kSlice / 8; ++part) {
      auto statistics = loadShared<Floats>(getStatistics(query) +
                                           (offset + getColumnOf(part, 0)) * 2 *
                                               sizeof(float));
      float *weights = scores.parts[part], means[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // With a huge bias, the log-sum-exp is far from exact.
        float power = __builtin_fmaf(weights[i], scale, statistics[i % 2]);
        weights[i] = exp2(Biased && power > 0 ? 0 : power);
        means[i] = weights[i] * statistics[2 + i % 2];
      }
#pragma unroll
      for (int row = 0; row < 2; ++row)
        dropout.apply(levels[part / 2].pairs[part % 2 * 2 + row],
                      weights + 2 * row);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        grads.parts[part][i] =
            __builtin_fmaf(weights[i], grads.parts[part][i], means[i]);
    }

    if (Biased && parameters.biasGradTiles)
      addStrip(
          getBiasTile(parameters, parameters.biasGradTiles, head, query, key),
          offset, grads);

    Squares weights[kSlice / 16], scoreGrads[kSlice / 16];
#pragma unroll
    for (int k = 0; k < kSlice; k += 16) {
      weights[k / 16] = packSquares<Type>(scores, k);
      scoreGrads[k / 16] = packSquares<Type>(grads, k);
      keep(queries + (2 + group), offset + k, scoreGrads[k / 16]);
    }
    beginProducts(keyGrad, valueGrad);
#pragma unroll
    for (int k = 0; k < kSlice; k += 16) {
      addMixed<Type>(valueGrad, weights[k / 16], resultGrad, offset + k);
      addMixed<Type>(keyGrad, scoreGrads[k / 16], queries, offset + k);
    }
    commitProducts();
    awaitProducts(keyGrad, valueGrad);
  };

  // The groups take turns at the gradient of the tile before, which needs what
  // both have found.
  for (int query = begin;; query += kTile) {
    commitFetches();
    awaitTiles();
    if (query + kTile < end)
      fetchQueries(query + kTile);
    if (query > begin && query / kTile % 2 == group)
      addQueryGrad(query - kTile);
    if (query >= end)
      break;
    if (head.seesAny(query, key))
#pragma nounroll
      for (int offset = 0; offset < kTile && query + offset < end;
           offset += kSlice)
        addSlice(query, offset);
  }

  float factor = 1 / parameters.keptShare;
  storeRows<Type>(head.ofKeys(p.valueGrad, p.valueSize), key, valueGrad,
                  values + group, factor, factor);
  factor *= p.scale;
  storeRows<Type>(head.ofKeys(p.keyGrad, p.headSize), key, keyGrad,
                  values + group, factor, factor);
}

/// A group stores the gradient of a tile of queries.
template <FloatType Type>
DEVICE void finishNotes(const Parameters &parameters, uint32_t block) {
  const AttentionParameters &p = parameters.attention;
  uint32_t pairs = countPairs(parameters.queryTiles);
  Head head(parameters, block / pairs);
  int group = getGroup(), tile = block % pairs * 2 + group;
  if (tile * kTile >= head.queryCount)
    return;
  Strip<kTile> sums =
      loadStrip<kTile>(getNotes(parameters, head)[tile].queryGrad, 0);
  float factor = p.scale / parameters.keptShare;
  storeRows<Type>(head.ofQueries(p.queryGrad, p.headSize), tile * kTile, sums,
                  getFirstTile() + group, factor, factor);
}

template <FloatType Type>
DEVICE void finishBias(const Parameters &p) {
  BiasTask task(p);
  if (!task.exists())
    return;
  const Operand &biasGrad = p.attention.biasGrad;
  Strip<kTile> sums =
      loadStrip<kTile>(at<FloatTile>(p.biasGradTiles, task.number), 0);
  float factor = 1 / p.keptShare;
  task.forEachScore</*Transposed=*/true>(
      biasGrad, [&](int part, int i, int64_t offset) INLINED {
        at<Half<Type>>(biasGrad.address, offset) = sums.parts[part][i] * factor;
      });
}

template <FloatType Type, bool Biased>
DEVICE void finish(const Parameters &p) {
  // The last sums are the likeliest to be cached.
  if (Biased && p.biasGradTiles &&
      getBlock() < countPairs(BiasTask::countAll(p)))
    finishBias<Type>(p);
  else
    finishNotes<Type>(p, __nvvm_read_ptx_sreg_nctaid_x() - 1 - getBlock());
}

#define DEFINE_KERNELS(NAME, ...)                                              \
  TILED_KERNEL(start##NAME, start<__VA_ARGS__>)                                \
  TILED_KERNEL(differentiate##NAME, differentiate<__VA_ARGS__>)                \
  TILED_KERNEL(finish##NAME, finish<__VA_ARGS__>)
DEFINE_KERNELS(Bf16, FloatType::BF16, false)
DEFINE_KERNELS(F16, FloatType::F16, false)
DEFINE_KERNELS(BiasedBf16, FloatType::BF16, true)
DEFINE_KERNELS(BiasedF16, FloatType::F16, true)
