// Turns attention's masks into what a library takes, under guards.

#include "Recognize/LibraryAttention.h"
#include "Recognize/Masks.h"

#include "mlir/Pass/Pass.h"
#include "llvm/ADT/SetVector.h"

namespace headwater {
#define GEN_PASS_DECL_SPECIALIZEMASKSPASS
#define GEN_PASS_DEF_SPECIALIZEMASKSPASS
#include "Recognize/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// The sum of `terms`, with all of `scores` along the axes in `full`.
static Array addTerms(GraphBuilder &b, ArrayRef<Value> terms,
                      ArrayRef<Extent> scores, ArrayRef<int64_t> full) {
  Shape shape(scores);
  for (int64_t axis : getAxes(std::ssize(scores), full))
    if (llvm::all_of(terms,
                     [&](Value term) { return shapeOf(term)[axis] == 1; }))
      shape[axis] = 1;
  Array sum = b.broadcastTo(terms.front(), shape);
  for (Value term : terms.drop_front())
    sum = sum + b.broadcastTo(term, shape);
  return sum;
}

/// A guard that every element of `condition` is true.
static void assumeAll(Array condition, StringRef description) {
  GraphBuilder &b = condition.getBuilder();
  Array all = b.reduce(Reduction::Min, condition, getAxes(rankOf(condition)));
  b.create<AssumeOp>(all, description);
}

/// Checks that `mask` is causal or not, as stated, and otherwise shows every
/// key. With `isPadded` it may hide the last keys of each row of the batch, and
/// the result is how many it shows, as i32[batch or 1].
static Array guardMask(Array mask, bool causal, bool isPadded) {
  GraphBuilder &b = mask.getBuilder();
  ArrayRef<Extent> shape = shapeOf(mask), rows = shape.drop_back();
  Type i32 = b.getI32Type();
  auto countTo = [&](ArrayRef<Extent> space, int64_t axis) {
    return b.broadcast(b.cast(b.iota(space[axis]), i32) + 1, space, axis);
  };

  // A row shows just its first n keys if n are visible and the last of them is
  // the nth. A key that is neither visible nor hidden spoils the count.
  Array isVisible = equal(mask, 0);
  Array end =
      b.reduce(Reduction::Max, where(isVisible, countTo(shape, kKey), 0), kKey);
  Array spoils = ~(isVisible | lessOrEqual(mask, kHidden));
  Array shown = b.cast(isVisible, i32);
  Array count = b.sum(shown - b.cast(spoils, i32), kKey);

  Array lengths;
  Array expected = b.splatExtent(shape[kKey], typeOf(end));
  if (isPadded) {
    lengths = max(b.reduce(Reduction::Max, end, {kHead, kQuery}), 1);
    expected = b.broadcast(lengths, rows, kBatch);
  }
  if (causal)
    expected = min(expected, countTo(rows, kQuery));
  Array isAtEnd = equal(end, expected);
  constexpr StringLiteral hidden[2][2] = {
      {"nothing", "only padding on the right"},
      {"only the future", "only the future and padding on the right"}};
  assumeAll(isAtEnd & equal(count, expected),
            ("attention hides " + hidden[causal][isPadded]).str());
  return lengths;
}

/// Checks that `term` rises with the key at ALiBi's slopes. On hidden keys it
/// may be lower. `lengths` may be null.
static void guardAlibi(GraphBuilder &b, Value term, ArrayRef<Extent> scores,
                       ArrayRef<float> slopes, Array lengths) {
  Axes full = {kHead, kKey};
  if (lengths && shapeOf(lengths)[0] != 1)
    full.push_back(kBatch);
  Array actual = addTerms(b, term, scores, full);
  ArrayRef<Extent> shape = shapeOf(actual);
  Array key = b.iota(shape, kKey);
  Array slope = b.constant(DenseElementsAttr::get(
      RankedTensorType::get(std::ssize(slopes), b.getF32Type()), slopes));
  Array rise = actual - b.broadcastTo(b.sliceAxis(actual, kKey, 0, 1), shape);
  Array distance = b.cast(key, b.getF32Type());
  Array error = rise - distance * b.broadcast(slope, shape, kHead);

  // A few times the rounding error of the largest term.
  Array tolerance = b.splatExtent(shape[kKey] + 100, typeOf(error)) * 2e-6;
  Array fits = lessOrEqual(-tolerance, error);
  if (lengths) {
    Array ends = b.reshape(b.cast(lengths, b.getI64Type()),
                           {shapeOf(lengths)[0], 1, 1, 1});
    fits = fits | lessOrEqual(b.broadcastTo(ends, shape), key);
  }
  if (shape[kQuery] != 1)
    fits = fits | less(b.iota(shape, kQuery), key);
  assumeAll(fits & lessOrEqual(error, tolerance), "attention's bias is ALiBi");
}

/// Whether the probe has settled what the masks are for every call.
static bool isProved(ArrayRef<Value> masks, ArrayRef<Extent> scores) {
  if (masks.size() == 1 && dependsOnlyOnOrder(masks[0]))
    return true;
  // Then the probe was the real thing, unless extents or weights enter.
  SetVector<Value> sources(masks.begin(), masks.end());
  bool isFixed = getConstants(scores.take_back(2)).has_value();
  for (size_t next = 0; isFixed && next < sources.size(); ++next) {
    Operation *op = sources[next].getDefiningOp();
    if (!op || isa<RandomMaskOp, RandomUniformOp>(op))
      return false;
    walkExtents(op, [&](Extent extent) { isFixed &= extent.isConstant(); });
    sources.insert_range(op->getOperands());
  }
  return isFixed;
}

namespace {

/// What stands in for a bias and a mask.
struct LibraryMasks {
  Value bias, keyLengths;
  /// The rows, as [batch, head, query], whose result is to be zero. May be
  /// null.
  Value emptyRows;
  bool causal = false;
  DenseF32ArrayAttr alibiSlopes;
};

} // namespace

/// Sums the terms that stay, raised to what a library takes. The term `filled`,
/// if any, stands for scores that are replaced, and not added to.
static void buildBias(GraphBuilder &b, const Hypothesis &hypothesis,
                      Value filled, ArrayRef<Extent> scores, bool zeroEmptyRows,
                      LibraryMasks &result) {
  SmallVector<Value> terms, hiding;
  for (Value term : hypothesis.others)
    (term == filled || mayHide(term) ? hiding : terms).push_back(term);
  if (!hiding.empty()) {
    terms.push_back(max(addTerms(b, hiding, scores, {}), kLeastBias));
    // Raising hidden keys changes nothing beside one that is not hidden.
    constexpr double moderate = -1000;
    hiding.append(hypothesis.masks);
    Array best =
        b.reduce(Reduction::Max, addTerms(b, hiding, scores, {}), kKey);
    Array isFine = less(moderate, best);
    if (zeroEmptyRows) {
      result.emptyRows = equal(best, -INFINITY);
      isFine = isFine | b(result.emptyRows);
    }
    assumeAll(isFine, "every query of attention sees a key");
  }
  if (!terms.empty())
    result.bias = addTerms(b, terms, scores, {kQuery, kKey});
}

static void clearRows(AttentionOp op, Value rows) {
  GraphBuilder b(op);
  b.setInsertionPointAfter(op);
  Shape shape = select(shapeOf(rows), {kBatch, kQuery, kHead});
  shape.push_back(1);
  Array isEmpty = b.reshape(b.transpose(rows, {kBatch, kQuery, kHead}), shape);
  Value result = op.getResult();
  Value cleared = where(b.broadcastTo(isEmpty, shapeOf(result)), 0, b(result));
  result.replaceAllUsesExcept(cleared, cleared.getDefiningOp());
}

static LibraryMasks specialize(GraphBuilder &b, const Hypothesis &hypothesis,
                               Value filled, ArrayRef<Extent> scores,
                               bool zeroEmptyRows, Origins &origins) {
  LibraryMasks result;
  result.causal = hypothesis.causal;
  Array lengths;
  if (!hypothesis.masks.empty() && !isProved(hypothesis.masks, scores)) {
    Axes full = {kKey};
    if (hypothesis.causal)
      full.push_back(kQuery);
    Array mask = addTerms(b, hypothesis.masks, scores, full);
    lengths =
        guardMask(mask, hypothesis.causal, origins.has(mask, Origins::Input));
  }
  if (lengths)
    result.keyLengths = b.broadcastTo(lengths, scores[kBatch]);
  if (hypothesis.alibi) {
    SmallVector<float> slopes = getAlibiSlopes(scores[kHead].getOffset());
    guardAlibi(b, hypothesis.alibi, scores, slopes, lengths);
    result.alibiSlopes = b.getDenseF32ArrayAttr(slopes);
  }
  buildBias(b, hypothesis, filled, scores, zeroEmptyRows, result);
  return result;
}

/// The stream of a mask that is drawn for this attention alone, as a whole.
static std::optional<int64_t> findDropoutStream(AttentionOp op) {
  for (Value keep = op.getKeep(); keep.hasOneUse() && keep.getDefiningOp();) {
    if (auto random = keep.getDefiningOp<RandomMaskOp>()) {
      bool matches = random.getRatio() == op.getDropoutRatio();
      return matches ? std::optional(random.getStream()) : std::nullopt;
    }
    if (!isa<TransposeOp, SliceOp>(keep.getDefiningOp()) && !getReshaped(keep))
      break;
    keep = keep.getDefiningOp()->getOperand(0);
  }
  return std::nullopt;
}

namespace {

class Specializer {
public:
  Specializer(Operation *root, bool asBias)
      : requirements(collect<RequireOp>(root)), asBias(asBias) {}

  /// Gives the reason if `op` stays as it is.
  std::optional<StringRef> rewrite(AttentionOp op) {
    auto [query, value] = getPaddedTypes(op);
    if (auto obstacle = findLibraryObstacle(query, value))
      return obstacle;
    if (op.getMask() && !(*op.getMaskValue() <= kHidden))
      return "its mask does not hide keys";
    std::optional<int64_t> stream;
    if (op.getKeep() && !(stream = findDropoutStream(op)))
      return "its dropout mask is given, shared or repeated";
    if (stream && op.getDropoutRatio() >= 1)
      return "it drops everything";
    std::optional<LibraryMasks> masks = getMasks(op);
    if (!masks)
      return "a trained weight may hide its keys";

    auto assign = [](MutableOperandRange operand, Value value) {
      operand.assign(value ? ValueRange(value) : ValueRange());
    };
    if (masks->bias)
      masks->bias =
          GraphBuilder(op).cast(masks->bias, elementTypeOf(op.getQuery()));
    assign(op.getBiasMutable(), masks->bias);
    assign(op.getKeyLengthsMutable(), masks->keyLengths);
    op.getMaskMutable().clear();
    op.getKeepMutable().clear();
    op.setMaskValue(std::nullopt);
    op.setZeroEmptyRows(false);
    op.setCausal(masks->causal);
    op.setAlibiSlopesAttr(masks->alibiSlopes);
    if (stream)
      op.setDropoutStream(stream);
    if (masks->emptyRows)
      clearRows(op, masks->emptyRows);
    padHeads(op);
    return std::nullopt;
  }

private:
  /// Layers that share their masks share the guards too.
  std::optional<LibraryMasks> getMasks(AttentionOp op) {
    Shape scores(shapeOf(op.getLogSumExp()));
    scores.push_back(shapeOf(op.getKey())[1]);
    // Rows without a key cost a pass over the result, so the usual batch has
    // none.
    bool zeroEmptyRows = asBias && op.getZeroEmptyRows();
    auto [entry, isNew] = known.try_emplace(
        {op->getBlock(), op.getBias(), op.getMask(), op.getMaskValueAttr(),
         ExtentsAttr::get(op.getContext(), scores), zeroEmptyRows});
    if (!isNew)
      return entry->second;

    GraphBuilder b(op);
    SmallVector<Value> terms = getScoreTerms(b, op);
    if (llvm::any_of(terms, [&](Value term) {
          return origins.has(term, Origins::Parameter) &&
                 mayHide(term, kHidden);
        }))
      return std::nullopt;
    Hypothesis hypothesis =
        asBias ? Hypothesis{.others = terms}
               : probeTerms(terms, scores, requirements, origins);
    Value filled = op.getMask() ? terms.back() : Value();
    entry->second =
        specialize(b, hypothesis, filled, scores, zeroEmptyRows, origins);
    return entry->second;
  }

  SmallVector<RequireOp> requirements;
  bool asBias;
  Origins origins;
  DenseMap<std::tuple<Block *, Value, Value, Attribute, Attribute, unsigned>,
           std::optional<LibraryMasks>>
      known;
};

struct SpecializeMasks
    : headwater::impl::SpecializeMasksPassBase<SpecializeMasks> {
  using Base::Base;

  void runOnOperation() override {
    Specializer specializer(getOperation(), asBias);
    for (AttentionOp op : collect<AttentionOp>(getOperation())) {
      if (op.getCausal() || op.getKeyLengths() || op.getAlibiSlopes() ||
          op.getQueryStarts() || (onlyHalf && !isHalf(op.getQuery())))
        continue;
      if (std::optional<StringRef> reason = specializer.rewrite(op))
        emitRemark(op.getLoc()) << "attention stays general: " << *reason;
    }
    eraseDeadOps(getOperation());
  }
};

} // namespace
