// Turns attention's masks into what a library takes, under guards.

#include "Recognize/Documents.h"
#include "Recognize/LibraryAttention.h"
#include "Recognize/MaskGuards.h"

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

/// Whether the probe has settled what the masks are for every call.
static bool isProved(const Hypothesis &hypothesis, ArrayRef<Extent> scores) {
  ArrayRef<Value> masks = hypothesis.masks;
  if (hypothesis.hasWindow || hypothesis.hasDocuments)
    return false;
  // A threshold that the probe has not reached could be anywhere.
  if (masks.size() == 1 && hypothesis.causal && dependsOnlyOnOrder(masks[0]))
    return true;
  // Then the probe was the real thing, unless extents or weights enter.
  bool isFixed = getConstants(scores.take_back(2)).has_value();
  for (Value source : findSources(masks)) {
    Operation *op = source.getDefiningOp();
    if (!op || isa<RandomMaskOp, RandomUniformOp>(op))
      return false;
    walkExtents(op, [&](Extent extent) { isFixed &= extent.isConstant(); });
  }
  return isFixed;
}

/// Whether the masks may have a window, perhaps one wider than the probe.
static bool suspectsWindow(const Hypothesis &hypothesis,
                           ArrayRef<Extent> scores) {
  if (hypothesis.alibi || !mayHaveWindow(scores))
    return false;
  auto varying = llvm::filter_to_vector(
      hypothesis.masks, [](Value term) { return shapeOf(term)[kQuery] != 1; });
  if (hypothesis.hasWindow || !hypothesis.causal)
    return !varying.empty();
  return varying.size() != 1 || !dependsOnQueryOnlyByOrder(varying[0]);
}

namespace {

/// What stands in for a bias and a mask.
struct LibraryMasks {
  Value bias, keyLengths, firstKeys;
  /// The rows, as [batch, head, query], whose result is to be zero. May be
  /// null.
  Value emptyRows;
  bool causal = false;
  /// Whether the queries before `firstKeys` give zeros.
  bool zeroEmptyRows = false;
  DenseF32ArrayAttr alibiSlopes;
  ExtentsAttr window;
  std::optional<Sequences> documents;
};

} // namespace

/// A row of `op` gives zeros if all of its terms are at most this.
static std::optional<double> findZeroLevel(AttentionOp op) {
  if (op.getSinks() && !mayHide(op.getSinks(), kHidden / 2))
    return kHidden;
  return op.getZeroEmptyRows() ? std::optional(-INFINITY) : std::nullopt;
}

/// Sums the terms that stay, raised to what a library takes. The term `filled`,
/// if any, stands for scores that are replaced, and not added to.
static void buildBias(GraphBuilder &b, const Hypothesis &hypothesis,
                      Value filled, ArrayRef<Extent> scores,
                      std::optional<double> zeroLevel, LibraryMasks &result) {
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
    if (zeroLevel) {
      result.emptyRows = lessOrEqual(best, *zeroLevel);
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

/// The extent that a batch's `size` gives, or 0 if that is null.
static Extent readWindow(Array size) {
  return size ? readCount(size, "window") : 0;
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
  Specializer(Operation *root, bool asBias, bool padsLeft)
      : requirements(collect<RequireOp>(root)), asBias(asBias),
        padsLeft(padsLeft) {}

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
    assign(op.getFirstKeysMutable(), masks->firstKeys);
    op.getMaskMutable().clear();
    op.getKeepMutable().clear();
    op.setMaskValue(std::nullopt);
    op.setZeroEmptyRows(masks->zeroEmptyRows);
    op.setCausal(masks->causal);
    op.setWindowAttr(masks->window);
    op.setAlibiSlopesAttr(masks->alibiSlopes);
    if (stream)
      op.setDropoutStream(stream);
    if (masks->emptyRows)
      clearRows(op, masks->emptyRows);
    if (masks->documents)
      splitIntoDocuments(op, *masks->documents);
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
    std::optional<double> zeroLevel =
        asBias || padsLeft ? findZeroLevel(op) : std::nullopt;
    bool hasSinks = static_cast<bool>(op.getSinks());
    GraphBuilder b(op);
    auto [entry, isNew] = known.try_emplace(
        {op->getBlock(), op.getBias(), op.getMask(), op.getMaskValueAttr(),
         ExtentsAttr::get(op.getContext(), scores),
         zeroLevel ? b.getF64FloatAttr(*zeroLevel) : Attribute(), hasSinks});
    if (!isNew)
      return entry->second;

    SmallVector<Value> terms = getScoreTerms(b, op);
    if (llvm::any_of(terms, [&](Value term) {
          return origins.has(term, Origins::Parameter) &&
                 mayHide(term, kHidden);
        }))
      return std::nullopt;
    Hypothesis hypothesis = guess(terms, scores, hasSinks);
    entry->second = specialize(b, hypothesis, scores, zeroLevel);
    buildBias(b, hypothesis, op.getMask() ? terms.back() : Value(), scores,
              zeroLevel, *entry->second);
    return entry->second;
  }

  bool readsInput(ArrayRef<Value> terms) {
    return llvm::any_of(
        terms, [&](Value term) { return origins.has(term, Origins::Input); });
  }

  Hypothesis guess(ArrayRef<Value> terms, ArrayRef<Extent> scores,
                   bool hasSinks);
  LibraryMasks specialize(GraphBuilder &b, const Hypothesis &hypothesis,
                          ArrayRef<Extent> scores,
                          std::optional<double> zeroLevel);
  Array getFirstKeys(Array mask);

  SmallVector<RequireOp> requirements;
  bool asBias, padsLeft;
  /// By a mask's block, the inputs that it reads, and its batch and queries.
  DenseMap<std::tuple<Block *, Attribute, Extent, Extent>, Value> firstKeys;
  Origins origins;
  DenseMap<std::tuple<Block *, Value, Value, Attribute, Attribute, Attribute,
                      unsigned>,
           std::optional<LibraryMasks>>
      known;
};

} // namespace

Hypothesis Specializer::guess(ArrayRef<Value> terms, ArrayRef<Extent> scores,
                              bool hasSinks) {
  Hypothesis none = {.others = llvm::to_vector(terms)};
  if (asBias)
    return none;
  Hypothesis hypothesis = probeTerms(terms, scores, requirements, origins);
  // A library's ALiBi differs by a constant in each row, which a sink notices.
  if (hasSinks && hypothesis.alibi)
    hypothesis.others.push_back(std::exchange(hypothesis.alibi, {}));
  // A bias would have to move along with the start of each sequence.
  bool mayStartLate = hypothesis.causal && !hypothesis.hasDocuments &&
                      hypothesis.others.empty();
  return padsLeft && !mayStartLate && readsInput(hypothesis.masks) ? none
                                                                   : hypothesis;
}

/// Layers that take turns between masks share one value, so that their tokens
/// are packed once. Each mask's guard checks that it fits.
Array Specializer::getFirstKeys(Array mask) {
  GraphBuilder &b = mask.getBuilder();
  ArrayRef<Extent> shape = shapeOf(mask);
  SmallVector<int64_t> inputs;
  for (Value source : findSources(Value(mask)))
    if (auto input = dyn_cast<BlockArgument>(source);
        input && origins.has(input, Origins::Input))
      inputs.push_back(input.getArgNumber());
  llvm::sort(inputs);
  Value &first = firstKeys[{b.getBlock(), b.getDenseI64ArrayAttr(inputs),
                            shape[kBatch], shape[kQuery]}];
  if (!first)
    first = findFirstKeys(mask);
  return b(first);
}

/// All but the bias.
LibraryMasks Specializer::specialize(GraphBuilder &b,
                                     const Hypothesis &hypothesis,
                                     ArrayRef<Extent> scores,
                                     std::optional<double> zeroLevel) {
  LibraryMasks result;
  result.causal = hypothesis.causal;
  Array lengths, first;
  if (!hypothesis.masks.empty() && !isProved(hypothesis, scores)) {
    Axes full = {kKey};
    if (hypothesis.causal)
      full.push_back(kQuery);
    if (hypothesis.hasDocuments)
      full = {kBatch, kQuery, kKey};
    Array mask = addTerms(b, hypothesis.masks, scores, full);
    bool isPadded = !hypothesis.hasDocuments && readsInput(hypothesis.masks);
    if (isPadded && padsLeft) {
      first = getFirstKeys(mask);
      result.firstKeys = b.broadcastTo(first, scores[kBatch]);
      result.zeroEmptyRows =
          zeroLevel && (hypothesis.hidesWholly || *zeroLevel >= kHidden);
      if (result.zeroEmptyRows)
        guardEmptyRows(mask, first, *zeroLevel);
      else
        assumeAll(equal(first, 0), kNoQueryInPadding);
    }
    MaskSizes sizes =
        guardMask(mask, {.causal = hypothesis.causal,
                         .hasWindow = suspectsWindow(hypothesis, scores),
                         .isPadded = isPadded,
                         .hasDocuments = hypothesis.hasDocuments,
                         .firstKeys = first});
    lengths = sizes.lengths;
    if (sizes.before)
      result.window = ExtentsAttr::get(
          b.getContext(), {readWindow(sizes.before), readWindow(sizes.after)});
    if (sizes.starts)
      result.documents = measureDocuments(sizes.starts, scores[kQuery]);
  }
  if (lengths)
    result.keyLengths = b.broadcastTo(lengths, scores[kBatch]);
  if (hypothesis.alibi) {
    SmallVector<float> slopes = getAlibiSlopes(scores[kHead].getOffset());
    guardAlibi(b, hypothesis.alibi, scores, slopes, lengths, first);
    result.alibiSlopes = b.getDenseF32ArrayAttr(slopes);
  }
  return result;
}

namespace {

struct SpecializeMasks
    : headwater::impl::SpecializeMasksPassBase<SpecializeMasks> {
  using Base::Base;

  void runOnOperation() override {
    Specializer specializer(getOperation(), asBias, leftPadding);
    for (AttentionOp op : collect<AttentionOp>(getOperation())) {
      if (op.getCausal() || op.getKeyLengths() || op.getAlibiSlopes() ||
          op.getWindow() || op.getQueryStarts() ||
          (onlyHalf && !isHalf(op.getQuery())))
        continue;
      if (std::optional<StringRef> reason = specializer.rewrite(op))
        emitRemark(op.getLoc()) << "attention stays general: " << *reason;
    }
    for (func::FuncOp function : getOperation().getOps<func::FuncOp>())
      if (!function.isExternal())
        guardWindows(function.front());
    eraseDeadOps(getOperation());
  }
};

} // namespace
