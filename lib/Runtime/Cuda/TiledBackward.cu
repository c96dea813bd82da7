// The backward pass of TiledAttention.cuh. With weights P, kept weights M and
// G = dO . V^T, the scores' gradient is (M * G - P * mean) / keptShare, where
// mean = keptShare * sum(dO * O).

#include "TiledNotes.cuh"

using namespace headwater::cuda;
using Parameters = TiledAttentionParameters;

template <Form F>
DEVICE void start(const Parameters &p) {
  uint32_t biasBlocks = F.isBiased() ? countPairs(BiasTask::countAll(p)) : 0;
  if (getBlock() < biasBlocks)
    arrangeBias<F.type, /*Transposed=*/true>(p);
  else
    startNotes<F.type>(p, getBlock() - biasBlocks);
}

/// A block takes two tiles of keys through their queries. Its scores are
/// transposed, so that a group's rows are its keys. If it has the `Whole` head,
/// it also starts and finishes the notes.
template <Form F, bool Whole>
DEVICE void takeKeys(const Parameters &parameters, const Head &head,
                     int firstKey) {
  // Half a tile of queries at a time leaves registers for a second block.
  constexpr int kSlice = kTile / 2,
                kStatisticsBytes = sizeof(TileNotes::statistics);
  const AttentionParameters &p = parameters.attention;
  TileNotes *notes = getNotes(parameters, head);
  Tile keys = getFixedFirstTile(), values = keys + 2;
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
  };
  auto fetchStatistics = [&](unsigned query) INLINED {
    if (uint32_t byte = getThreadInBlock() * sizeof(Vector);
        byte < kStatisticsBytes)
      fetchVector(getStatistics(query) + byte,
                  reinterpret_cast<char *>(notes) +
                      (query / kTile * uint32_t{sizeof(TileNotes)} + byte),
                  /*exists=*/true);
  };

  int begin = p.causal ? firstKey : 0,
      end = Whole || head.keyCount > 0 ? head.queryCount : 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    fetch(keys + i, head.ofKeys(p.key, p.headSize), firstKey + i * kTile);
    fetch(values + i, head.ofKeys(p.value, p.valueSize), firstKey + i * kTile);
  }
  if (begin < end)
    fetchQueries(begin);
  if (Whole && firstKey == 0) {
    constexpr int kTilesAtOnce = 4;
    for (int query = 0; query < end; query += kTilesAtOnce * kTile)
      noteStatistics<F.type, kTilesAtOnce>(parameters, head, query);
    __syncthreads();
  }
  if (begin < end)
    fetchStatistics(begin);

  int group = getGroup(), key = firstKey + group * kTile;
  float scale = p.scale * kLog2E;
  Dropout dropout(parameters, head);
  Ramp ramp(head, F.term);
  Strip<F.width> keyGrad, valueGrad;

  auto addQueryGrad = [&](unsigned query, Strip<F.width> &sum) INLINED {
    auto addTiles = [&](int count) INLINED {
      beginProducts(sum);
#pragma unroll
      for (int i = 0; i < count; ++i)
        addMixedByColumns<F.type>(sum, getStage(query) + (2 + i), keys + i);
      commitProducts();
      awaitProducts(sum);
    };
    if (head.seesAny(query, firstKey + kTile))
      addTiles(2);
    else if (!Whole || head.seesAny(query, firstKey))
      addTiles(1);
    if constexpr (!Whole) {
      addStrip(notes[query / kTile].queryGrad, 0, sum);
    } else if (head.seesAny(query, firstKey + 2 * kTile)) {
      storeStrip(notes[query / kTile].queryGrad, sum);
    } else {
      float factor = p.scale / parameters.keptShare;
      meetInGroup(1 + group);
      storeRows<F.type>(head.ofQueries(p.queryGrad, p.headSize), query, sum,
                        getStage(query) + 2, factor, factor);
    }
  };

  auto addSlice = [&](int query, int offset) INLINED {
    Tile queries = getStage(query), resultGrad = queries + 1;
    Strip<kSlice> scores, grads;
    Squares levels[kSlice / 16] = {};
    auto drawLevels = [&]() INLINED {
      if (!F.drops)
        return;
#pragma unroll
      for (int k = 0; k < kSlice; k += 16)
        levels[k / 16] =
            dropout.drawTransposed(query + offset + k, key + getFirstRow());
    };
    if constexpr (F.isBiased()) {
      scores = loadStrip<kSlice>(
          getBiasTile(parameters, parameters.biasTiles, head, query, key),
          offset);
      drawLevels();
      beginProducts(scores);
    } else if constexpr (F.term == Term::Alibi) {
      scores = ramp.getStrip<kSlice, /*Transposed=*/true>(query + offset, key);
      beginProducts(scores);
    } else {
      beginProducts();
    }
    multiplyRows<F.type, F.width>(scores, keys + group, queries, offset,
                                  /*adds=*/F.term != Term::None);
    multiplyRows<F.type, F.width>(grads, values + group, resultGrad, offset,
                                  /*adds=*/false);
    commitProducts();
    if constexpr (!F.isBiased())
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
        weights[i] = exp2(F.isBiased() && power > 0 ? 0 : power);
        means[i] = weights[i] * statistics[2 + i % 2];
      }
#pragma unroll
      for (int row = 0; F.drops && row < 2; ++row)
        dropout.apply(levels[part / 2].pairs[part % 2 * 2 + row],
                      weights + 2 * row);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        grads.parts[part][i] =
            __builtin_fmaf(weights[i], grads.parts[part][i], means[i]);
    }

    if (F.isBiased() && parameters.biasGradTiles)
      addStrip(
          getBiasTile(parameters, parameters.biasGradTiles, head, query, key),
          offset, grads);

    Squares weights[kSlice / 16], scoreGrads[kSlice / 16];
#pragma unroll
    for (int k = 0; k < kSlice; k += 16) {
      weights[k / 16] = packSquares<F.type>(scores, k);
      scoreGrads[k / 16] = packSquares<F.type>(grads, k);
      keep(queries + (2 + group), offset + k, scoreGrads[k / 16]);
    }
    beginProducts(keyGrad, valueGrad);
#pragma unroll
    for (int k = 0; k < kSlice; k += 16) {
      addMixed<F.type>(valueGrad, weights[k / 16], resultGrad, offset + k);
      addMixed<F.type>(keyGrad, scoreGrads[k / 16], queries, offset + k);
    }
    commitProducts();
    awaitProducts(keyGrad, valueGrad);
  };

  // The groups take turns at the gradient of the tile before, which needs what
  // both have found.
  for (int query = begin;; query += kTile) {
    bool hasTurn = query > begin && query / kTile % 2 == group;
    Strip<F.width> queryGrad;
    if (Whole && hasTurn && firstKey > 0)
      queryGrad = loadStrip<F.width>(notes[query / kTile - 1].queryGrad, 0);
    commitFetches();
    awaitTiles();
    if (query + kTile < end) {
      fetchQueries(query + kTile);
      fetchStatistics(query + kTile);
    }
    if (hasTurn)
      addQueryGrad(query - kTile, queryGrad);
    if (query >= end)
      break;
    if (head.seesAny(query, key))
#pragma nounroll
      for (int offset = 0; offset < kTile && query + offset < end;
           offset += kSlice)
        addSlice(query, offset);
  }

  float factor = 1 / parameters.keptShare;
  storeRows<F.type>(head.ofShares(parameters.valueShares, p.valueSize), key,
                    valueGrad, values + group, factor, factor);
  factor *= p.scale;
  storeRows<F.type>(head.ofShares(parameters.keyShares, p.headSize), key,
                    keyGrad, values + group, factor, factor);
}

/// The last block of a head finishes its notes while they are cached, unless
/// there is a bias, and so one more launch anyway.
template <Form F>
DEVICE void differentiate(const Parameters &p) {
  Turn turn(p, countPairs(p.keyTiles));
  Head head(p, turn.head);
  // Without keys, there are still the queries' zeros to store.
  uint32_t blocks =
      head.keyCount == 0 ? 1 : countPairs((head.keyCount + kTile - 1) / kTile);
  if (turn.pair >= blocks)
    return;
  takeKeys<F, /*Whole=*/false>(p, head, turn.pair * 2 * kTile);
  if (F.isBiased() || !isLastOfHead(p, head, blocks))
    return;
  constexpr int kTilesOfGroup = 3;
  for (int tile = 0; tile * kTile < head.queryCount; tile += 2 * kTilesOfGroup)
    finishNotes<F, kTilesOfGroup>(p, head, tile);
}

template <Form F>
DEVICE void differentiateWhole(const Parameters &p) {
  Head head(p, getBlock());
  // Without keys, there are still the queries' zeros to store.
  for (int key = 0; key == 0 || key < head.keyCount; key += 2 * kTile) {
    takeKeys<F, /*Whole=*/true>(p, head, key);
    __syncthreads();
  }
}

template <Form F>
DEVICE void finishBias(const Parameters &p) {
  BiasTask task(p);
  if (!task.exists())
    return;
  const Operand &biasGrad = p.attention.biasGrad;
  Strip<kTile> sums =
      loadStrip<kTile>(at<FloatTile>(p.biasGradTiles, task.number), 0);
  float factor = 1 / p.keptShare;
  task.forEachScore</*Transposed=*/true>(biasGrad, [&](int part, int i,
                                                       int64_t offset) INLINED {
    at<Half<F.type>>(biasGrad.address, offset) = sums.parts[part][i] * factor;
  });
}

template <Form F>
DEVICE void finish(const Parameters &p) {
  if (p.biasGradTiles && getBlock() < countPairs(BiasTask::countAll(p)))
    return finishBias<F>(p);
  // The last sums are the likeliest to be cached.
  uint32_t block = countAllBlocks() - 1 - getBlock(),
           pairs = countPairs(p.queryTiles);
  finishNotes<F, 1>(p, Head(p, block / pairs), block % pairs * 2);
}

/// A block adds up a group's shares for a few keys, or for their values.
template <Form F>
DEVICE void sumShares(const Parameters &parameters) {
  const AttentionParameters &p = parameters.attention;
  uint32_t runs = parameters.keyTiles * (kTile / kSummedKeys);
  // The last shares are the likeliest to be cached.
  uint32_t block = countAllBlocks() - 1 - getBlock(), run = block / 2;
  Head head(parameters, run / runs * parameters.groupSize);
  bool isValue = block % 2 != 0;
  const Operand &shares =
      isValue ? parameters.valueShares : parameters.keyShares;
  int size = isValue ? p.valueSize : p.headSize;
  int key = run % runs * kSummedKeys, row = getThreadInBlock() / 8,
      vector = getThreadInBlock() % 8;
  Rows first = head.ofShares(shares, size);
  if (!first.has(key + row, vector))
    return;

  float sums[8] = {};
#pragma unroll 4
  for (uint32_t member = 0; member < parameters.groupSize; ++member) {
    Vector share = (&first.at(key, row, vector))[member * (size / 8)];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i] += unpack<F.type>(share[i / 2], i % 2);
  }
  Vector sum;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sum[i] = pack<F.type>(sums + 2 * i);
  head.ofKeys(isValue ? p.valueGrad : p.keyGrad, size).at(key, row, vector) =
      sum;
}

static constexpr int countResidentBlocks(Form) { return 2; }

TILED_TYPES(start, start)
TILED_TYPES(startBiased, start, Term::Bias)
TILED_FORMS(differentiate, differentiate, /*drops=*/false)
TILED_FORMS(differentiateDropping, differentiate, /*drops=*/true)
TILED_FORMS(differentiateWhole, differentiateWhole, /*drops=*/false)
TILED_FORMS(differentiateWholeDropping, differentiateWhole, /*drops=*/true)
TILED_TYPES(finishBiased, finish, Term::Bias)
TILED_TYPES(sumShares, sumShares)
