// Chooses and launches the kernels of TiledForward.cu and TiledBackward.cu.

#include "TiledAttention.h"

#include "AttentionGraph.h"

#include <absl/status/status_macros.h>

#include <algorithm>
#include <cmath>

using namespace headwater;
using namespace headwater::cuda;

static constexpr char kForwardPtx[] = {
#embed "TiledForward.ptx"
};
static constexpr char kBackwardPtx[] = {
#embed "TiledBackward.ptx"
};

/// The head sizes below a tile's that have kernels of their own.
static constexpr uint32_t kNarrowest = 32, kNarrow = 40;

/// Two for each processor of an H100.
static constexpr int64_t kResidentBlocks = 264;

static int64_t countTiles(int64_t rows) { return countPieces(rows, kTile); }

/// Whether the batch shares the bias, and its tiles stay cached.
static bool suitsBias(const BoundAttention &op) {
  constexpr int64_t mostTiles = (32 << 20) / sizeof(FloatTile);
  auto [batch, heads, queries] = getBiasSizes(op);
  return op.biasType == op.dtype && batch == 1 &&
         heads * countTiles(op.queryLength) * countTiles(op.keyLength) <=
             mostTiles;
}

/// Whether the backward pass gives each block a whole head. That spares it
/// atomics and a pass of zeros, but must leave enough blocks, and short ones.
static bool takesWholeHeads(int64_t heads, int64_t queries, int64_t keys) {
  constexpr int64_t longest = 256, manyHeads = 512;
  return std::max(queries, keys) <= longest && heads >= manyHeads;
}

/// Under a causal mask, the heads that fill the machine once or twice. The
/// backward pass has more to keep cached for each.
static uint32_t countSortedHeads(bool isCausal, bool isBackward,
                                 int64_t tiles) {
  int64_t blocks = isBackward ? kResidentBlocks : 2 * kResidentBlocks;
  return isCausal && tiles > 0
             ? std::max<int64_t>(blocks / countPairs(tiles), 1)
             : 1;
}

/// The narrowest kernels that take the heads.
static uint32_t chooseWidth(const AttentionParameters &p) {
  int64_t size = std::max(p.headSize, p.valueSize);
  if (p.bias.address || p.alibiSlopes || size > kNarrow)
    return kTile;
  return size > kNarrowest ? kNarrow : kNarrowest;
}

/// The part of a kernel's name that gives its form, but for the type.
static std::string nameForm(const TiledAttentionParameters &p) {
  std::string name = p.threshold > 0 ? "Dropping" : "";
  if (p.attention.bias.address)
    return name + "Biased";
  if (p.attention.alibiSlopes)
    return name + "Sloped";
  return p.width < kTile ? name + std::to_string(p.width) : name;
}

/// The kernels count a sequence's vectors in 32 bits.
static absl::Status checkSpans(const TiledAttentionParameters &parameters) {
  const AttentionParameters &p = parameters.attention;
  constexpr int64_t mostElements = int64_t{8} << 32;
  auto fits = [](int64_t length, std::initializer_list<Operand> operands) {
    return std::ranges::all_of(operands, [&](const Operand &operand) {
      return length * operand.strides[2] < mostElements;
    });
  };
  if (fits(p.sequences.queryLength,
           {p.query, p.result, p.resultGrad, p.queryGrad}) &&
      fits(p.sequences.keyLength,
           {p.key, p.value, p.keyGrad, p.valueGrad, parameters.keyShares,
            parameters.valueShares}))
    return absl::OkStatus();
  return absl::UnimplementedError(
      "a sequence of an attention spans 64 GiB or more\n"
      "note: --deterministic leaves it to cuDNN");
}

static bool beatsCudnn(const BoundAttention &op) {
  constexpr int64_t longestPacked = 1024, longestUnmasked = 1024,
                    longestBiased = 512;
  int64_t length = std::max(op.queryLength, op.keyLength);
  if (op.dropoutRatio > 0 || (op.isPacked() && length <= longestPacked))
    return true;
  int64_t heads = op.batch * op.queryHeads;
  if (op.isBackward() && takesWholeHeads(heads, op.queryLength, op.keyLength))
    return true;
  // The blocks must fill the machine, and the queries their tiles.
  int64_t tiles = countTiles(op.isBackward() ? op.keyLength : op.queryLength);
  if (heads * countPairs(tiles) < kResidentBlocks || op.queryLength < kTile)
    return false;
  // cuDNN is slow at a bias's gradient, and at rows that are not aligned.
  if (op.bias)
    return op.isBackward() ? op.biasGrad || length <= longestBiased
                           : op.keyLength % 8 != 0;
  return !op.alibiSlopes.empty() ||
         std::max(op.headSize, op.valueSize) <= kNarrow ||
         (op.isBackward() && (op.causal || length <= longestUnmasked));
}

bool TiledAttention::suits(const BoundAttention &op) const {
  // Dropout's counter has room for this many positions, and its threshold must
  // be a finite float16.
  constexpr int64_t longest = 1 << 17;
  constexpr float mostDropped = 0.95F;
  // The bias is divided by the scale.
  constexpr float leastScale = 1e-4F, mostScale = 1e4F;
  int64_t length = std::max(op.queryLength, op.keyLength);
  return context.gpu.architecture == 90 && !context.isDeterministic &&
         beatsCudnn(op) && op.dropoutRatio <= mostDropped &&
         op.scale >= leastScale && op.scale <= mostScale && !op.hasWindow() &&
         std::max(op.headSize, op.valueSize) <= kTile && length <= longest &&
         (!op.bias || (suitsBias(op) && op.alibiSlopes.empty()));
}

absl::StatusOr<Step>
TiledAttention::prepareLaunch(std::string name, int64_t blocks, int sharedBytes,
                              const TiledAttentionParameters &parameters) {
  bool isBackward = parameters.attention.resultGrad.address != 0;
  std::string_view ptx =
      isBackward ? std::string_view(kBackwardPtx, sizeof(kBackwardPtx))
                 : std::string_view(kForwardPtx, sizeof(kForwardPtx));
  name += parameters.attention.query.type == FloatType::BF16 ? "Bf16" : "F16";
  ABSL_ASSIGN_OR_RETURN(CUfunction function,
                        context.loadKernel(ptx, name, sharedBytes));
  auto launch = [this, function, blocks, sharedBytes, parameters] {
    return context.launch(function, {blocks}, kTiledThreads,
                          Arguments::of(parameters),
                          /*startEarly=*/context.isCapturing, sharedBytes);
  };
  return Step{"", launch};
}

absl::StatusOr<std::vector<Step>>
TiledAttention::prepare(const AttentionParameters &attention) {
  const Sequences &lengths = attention.sequences;
  bool isBackward = attention.resultGrad.address != 0,
       isBiased = attention.bias.address != 0;
  int64_t queryTiles = countTiles(lengths.queryLength),
          keyTiles = countTiles(lengths.keyLength);
  int64_t biasTiles = attention.biasSizes[1] * queryTiles * keyTiles;
  auto threshold = static_cast<uint32_t>(
      std::lround(attention.dropoutRatio * kDropoutLevels));
  TiledAttentionParameters parameters{
      .attention = attention,
      .threshold = threshold,
      .keptShare = 1 - static_cast<float>(threshold) / kDropoutLevels,
      .width = chooseWidth(attention),
      .queryTiles = static_cast<uint32_t>(queryTiles),
      .keyTiles = static_cast<uint32_t>(keyTiles),
      .sortedHeads = countSortedHeads(attention.causal, isBackward,
                                      isBackward ? keyTiles : queryTiles),
      .groupSize =
          static_cast<uint32_t>(attention.queryHeads / attention.keyHeads),
      .keyShares = attention.keyGrad,
      .valueShares = attention.valueGrad,
      .notesPerHead = lengths.queryStarts
                          ? countTiles(lengths.queryCapacity) + lengths.batch
                          : lengths.batch * queryTiles};

  Arena &workspace = context.getWorkspace();
  DevicePointer end = workspace.getAddress();
  auto reserve = [&](bool isNeeded, size_t bytes) {
    return isNeeded ? std::exchange(end, end + bytes) : 0;
  };
  parameters.notes =
      reserve(isBackward, attention.queryHeads * parameters.notesPerHead *
                              sizeof(TileNotes));
  parameters.biasTiles = reserve(isBiased, biasTiles * sizeof(FloatTile));
  parameters.biasGradTiles =
      reserve(attention.biasGrad.address != 0, biasTiles * sizeof(FloatTile));
  bool hasShares = isBackward && parameters.groupSize > 1;
  auto reserveShares = [&](int64_t size) -> Operand {
    int64_t row = attention.queryHeads * size;
    int64_t sequence = lengths.keyStarts ? 0 : lengths.keyLength * row;
    int64_t elements = lengths.keyStarts ? lengths.keyCapacity * row
                                         : lengths.batch * sequence;
    return {reserve(true, elements * sizeof(uint16_t)),
            {sequence, size, row},
            attention.key.type};
  };
  if (hasShares) {
    parameters.keyShares = reserveShares(attention.headSize);
    parameters.valueShares = reserveShares(attention.valueSize);
  }
  ABSL_RETURN_IF_ERROR(checkSpans(parameters));
  int64_t heads = lengths.batch * attention.queryHeads;
  parameters.blocksDone = reserve(isBackward, heads * sizeof(uint32_t));
  ABSL_RETURN_IF_ERROR(
      workspace.grow(static_cast<int64_t>(end - workspace.getAddress())));

  std::vector<Step> steps;
  auto add = [&](const std::string &name, int64_t blocks,
                 int sharedBytes = 0) -> absl::Status {
    if (blocks > 0) {
      ABSL_ASSIGN_OR_RETURN(
          steps.emplace_back(),
          prepareLaunch(name, blocks, sharedBytes, parameters));
    }
    return absl::OkStatus();
  };
  int64_t queryPairs = heads * countPairs(queryTiles);
  int64_t biasPairs = isBiased ? countPairs(biasTiles) : 0;
  std::string form = nameForm(parameters),
              start = isBiased ? "startBiased" : "start";
  if (!isBackward) {
    ABSL_RETURN_IF_ERROR(add("arrangeBiased", biasPairs));
    ABSL_RETURN_IF_ERROR(add("attend" + form, queryPairs, kForwardSharedBytes));
    return steps;
  }
  int64_t biasGradPairs = parameters.biasGradTiles ? biasPairs : 0;
  if (takesWholeHeads(heads, lengths.queryLength, lengths.keyLength)) {
    ABSL_RETURN_IF_ERROR(add(start, biasPairs));
    ABSL_RETURN_IF_ERROR(
        add("differentiateWhole" + form, heads, kBackwardSharedBytes));
    ABSL_RETURN_IF_ERROR(add("finishBiased", biasGradPairs));
  } else {
    ABSL_RETURN_IF_ERROR(add(start, biasPairs + heads * queryTiles));
    ABSL_RETURN_IF_ERROR(add("differentiate" + form,
                             heads * countPairs(keyTiles),
                             kBackwardSharedBytes));
    ABSL_RETURN_IF_ERROR(add("finishBiased",
                             isBiased ? biasGradPairs + queryPairs : 0,
                             2 * kTileBytes));
  }
  int64_t runs =
      lengths.batch * attention.keyHeads * keyTiles * (kTile / kSummedKeys);
  ABSL_RETURN_IF_ERROR(add("sumShares", hasShares ? 2 * runs : 0));
  return steps;
}
