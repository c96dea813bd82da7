// The backward sweep that finds the live rows of each value.

#include "Liveness.h"

#include "Recognize/LibraryAttention.h"
#include "headwater/Dialect/Graph/Model.h"

using namespace mlir;
using namespace headwater::graph;
using namespace headwater::upstream;

static void noteEnd(const LiveRows &live, const Twine &clause) {
  if (live && live.rows->cause)
    live.rows->cause->report.addEnd(clause);
}

Liveness::Liveness(Block &body, bool crossesAttention, bool bucket)
    : crossesAttention(crossesAttention), isForDevice(bucket),
      dependencies(body), sets(hoistEarlyValues(body), dependencies, bucket) {
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body))))
    if (!early.contains(op))
      visit(op);
}

//===----------------------------------------------------------------------===//
// Early values
//===----------------------------------------------------------------------===//

bool Liveness::isEarly(Value value) const {
  if (auto argument = dyn_cast<BlockArgument>(value))
    return getRole(argument) != Role::Parameter;
  return early.contains(value.getDefiningOp());
}

/// Rows that have a count were chosen already, and a second count would have to
/// wait for the first.
bool Liveness::isPacked(Operation *op) const {
  return !dependencies.getCountDefinitions(op).empty();
}

/// Whether `labels` is an input with one element for each example.
static bool labelsExamples(Value labels) {
  labels = lookThrough<ReshapeOp, CastOp>(labels);
  return isa<BlockArgument>(labels) && rankOf(labels) &&
         product(shapeOf(labels).drop_front()) == 1;
}

bool Liveness::hasEarlyLabels(CrossEntropyOp op) const {
  // A batch seldom holds examples without a label, so a device should not wait
  // for their count.
  return op.getIgnoreIndex() && isEarly(op.getLabels()) &&
         op.getType().getNumElements() != 1 && !isPacked(op) &&
         !(isForDevice && labelsExamples(op.getLabels()));
}

bool Liveness::hasEarlyIndices(GatherOp op) const {
  return crossesAttention && op.getInput().getDefiningOp() &&
         !isEarly(op.getInput()) &&
         llvm::all_of(op.getIndices(),
                      [&](Value index) { return isEarly(index); });
}

/// Whether `value` holds integers or booleans, whatever its type is now. No
/// gradient can be asked of such a value.
static bool isDiscrete(Value value) {
  while (typeOf(value).isFloat() &&
         isa_and_present<CastOp, ReshapeOp, TransposeOp, SliceOp, PadOp>(
             value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return !typeOf(value).isFloat();
}

std::optional<Liveness::Gate> Liveness::getGate(Operation *op,
                                                unsigned operand) const {
  if (!(isa<MulOp>(op) || (isa<WhereOp>(op) && operand)) ||
      isEarly(op->getOperand(operand)))
    return std::nullopt;
  Value mask = op->getOperand(isa<MulOp>(op) ? 1 - operand : 0);
  Gate gate = {mask, getAxes(rankOf(mask))};
  if (auto broadcast = mask.getDefiningOp<BroadcastOp>())
    gate = {broadcast.getInput(), Axes(broadcast.getAxes())};
  bool variesByBatch =
      isa<BlockArgument>(gate.mask)
          ? getRole(cast<BlockArgument>(gate.mask)) == Role::Input
          : early.lookup(gate.mask.getDefiningOp());
  if (!isEarly(mask) || !variesByBatch || !isDiscrete(gate.mask) ||
      typeOf(gate.mask).getNumElements() == 1 || isPacked(op))
    return std::nullopt;
  return gate;
}

/// `bias` with zero for each term that is not early, or null if none is. A
/// learned term is taken to be small beside the value of a mask. Fails if one
/// may be a mask itself.
FailureOr<Value> Liveness::getEarlyTerms(Value bias, unsigned depth) {
  if (isEarly(bias))
    return bias;
  if (auto found = earlyTerms.find(bias); found != earlyTerms.end())
    return found->second;
  Operation *op = bias.getDefiningOp();
  if (!depth || unknown.contains(op) ||
      !isa_and_present<AddOp, WhereOp, CastOp, BroadcastOp, ReshapeOp,
                       TransposeOp, SliceOp>(op) ||
      (isa<WhereOp>(op) && !isEarly(op->getOperand(0))))
    return mayHide(bias, kHidden) ? FailureOr<Value>() : Value();
  SmallVector<Value> terms;
  for (Value operand : op->getOperands()) {
    FailureOr<Value> term = getEarlyTerms(operand, depth - 1);
    if (failed(term))
      return failure();
    terms.push_back(*term);
  }
  if (llvm::all_of(llvm::drop_begin(terms, isa<WhereOp>(op) ? 1 : 0),
                   [](Value term) { return !term; }))
    return Value();

  Operation *previous = op->getPrevNode();
  GraphBuilder b(op);
  for (auto [term, operand] : llvm::zip(terms, op->getOperands()))
    term = term ? term : b.splatLike(0, operand);
  Operation *copy = b.clone(*op);
  copy->setOperands(terms);
  for (Operation *added = copy; added != previous; added = added->getPrevNode())
    early[added] = false;
  return earlyTerms[bias] = copy->getResult(0);
}

Visibility Liveness::getVisibility(AttentionOp op) {
  ArrayRef<Extent> query = shapeOf(op.getQuery());
  Visibility visibility;
  visibility.shape = {query[0], query[2], query[1], shapeOf(op.getKey())[1]};
  Value mask = op.getMask(), bias = op.getBias(), lengths = op.getKeyLengths();
  if (op.getCausal() || lengths || op.getWindow()) {
    Value first = op.getFirstKeys();
    if (!mask && (!lengths || isEarly(lengths)) && (!first || isEarly(first))) {
      visibility.causal = op.getCausal();
      visibility.keyLengths = lengths;
      visibility.firstKeys = first;
    }
    return visibility;
  }

  if ((mask && !isEarly(mask)) || op.getAlibiSlopes())
    return visibility;
  FailureOr<Value> terms = bias ? getEarlyTerms(bias, /*depth=*/8) : Value();
  if (failed(terms))
    return visibility;
  visibility.mask = mask;
  visibility.bias = *terms;
  visibility.maskValue = op.getMaskValue().value_or(0);
  visibility.zeroEmptyRows = op.getZeroEmptyRows();
  visibility.isDouble = elementTypeOf(op.getQuery()).isF64();
  return visibility;
}

/// Returns the first op after those that masks may be built from.
Operation *Liveness::hoistEarlyValues(Block &body) {
  SmallVector<Operation *> roots;
  auto addRoot = [&](Value value) {
    if (value)
      roots.push_back(value.getDefiningOp());
  };
  unsigned numAttentions = 0;
  for (Operation &op : body) {
    bool isCheap = getFlops(&op) == 0 && !getStream(&op) &&
                   !op.getNumRegions() && !isa<OpaqueOp, func::ReturnOp>(op);
    bool readsInput = false;
    for (Value operand : op.getOperands()) {
      isCheap &= isEarly(operand);
      if (auto argument = dyn_cast<BlockArgument>(operand))
        readsInput |= getRole(argument) == Role::Input;
    }
    unsigned layer = isa<AttentionOp>(op) ? ++numAttentions : 0;
    for (Operation *input : dependencies.getInputs(&op)) {
      isCheap &= early.contains(input);
      readsInput |= early.lookup(input);
      layer = std::max(layer, layers.lookup(input));
    }
    layers[&op] = layer;
    if (isCheap) {
      early[&op] = readsInput;
      continue;
    }

    // The masks mention the same counts as the ops that they come from.
    SmallVector<Operation *> counts = dependencies.getCountDefinitions(&op);
    if (!llvm::all_of(
            counts, [&](Operation *count) { return early.contains(count); })) {
      unknown.insert(&op);
      continue;
    }
    roots.append(counts);
    for (unsigned operand : llvm::seq(op.getNumOperands()))
      if (std::optional<Gate> gate = getGate(&op, operand))
        addRoot(gate->mask);
    if (auto loss = dyn_cast<CrossEntropyOp>(op); loss && hasEarlyLabels(loss))
      addRoot(loss.getLabels());
    if (auto gather = dyn_cast<GatherOp>(op); gather && hasEarlyIndices(gather))
      llvm::for_each(gather.getIndices(), addRoot);
    if (auto attention = dyn_cast<AttentionOp>(op);
        attention && crossesAttention) {
      Visibility visibility = getVisibility(attention);
      for (Value value : {visibility.mask, visibility.bias,
                          visibility.keyLengths, visibility.firstKeys})
        addRoot(value);
    }
  }
  return dependencies.hoist(roots);
}

//===----------------------------------------------------------------------===//
// Users
//===----------------------------------------------------------------------===//

/// What `demand` needs, as rows along `axes`, which are more than its own. Null
/// if that is all, or cannot be said.
RowSet *Liveness::lift(const Demand &demand, ArrayRef<SubAxis> axes) {
  ArrayRef<Extent> shape = shapeOf(demand.use->get());
  std::optional<Axes> target = asWholeAxes(shape, axes);
  std::optional<Axes> own = asWholeAxes(shape, demand.live.axes);
  if (!target || !own || unknown.contains(demand.use->getOwner()))
    return nullptr;
  auto places = llvm::map_to_vector(*own, [&](int64_t axis) -> int64_t {
    return llvm::find(*target, axis) - target->begin();
  });
  if (!llvm::is_sorted(places) || llvm::is_contained(places, std::ssize(axes)))
    return nullptr;

  RowSet *rows = demand.live.rows;
  if (rows)
    rows = sets.getRepeated(rows, select(shape, *target), places);
  auto slice = dyn_cast<SliceOp>(demand.use->getOwner());
  if (!slice || llvm::all_of(*target, [&](int64_t axis) {
        return slice.keepsAxis(axis);
      }))
    return rows;
  RowSet *window = sets.getSliced(slice, *target, nullptr);
  return rows ? sets.getIntersection(rows, window) : window;
}

LiveRows Liveness::uniteDemands(Value value) {
  ArrayRef<Demand> all = demands[value];
  const Demand *finest = llvm::max_element(all, [](auto &lhs, auto &rhs) {
    return lhs.live.axes.size() < rhs.live.axes.size();
  });
  if (all.empty() || !finest->live)
    return {};
  SmallVector<RowSet *> parts;
  for (const Demand &demand : all) {
    parts.push_back(demand.live.axes == finest->live.axes
                        ? demand.live.rows
                        : lift(demand, finest->live.axes));
    if (!parts.back()) {
      if (Cause *cause = finest->live.rows->cause)
        cause->report.addStop(*demand.use);
      return {};
    }
  }
  return {finest->live.axes, sets.getUnion(parts)};
}

//===----------------------------------------------------------------------===//
// Ops
//===----------------------------------------------------------------------===//

/// Carries `live` to the operands, or returns why it cannot.
std::optional<StringRef> Liveness::cross(Operation *op, const LiveRows &live,
                                         MutableArrayRef<LiveRows> needs) {
  if (isa<AttentionOp>(op))
    return "mixes tokens";
  if (getStream(op) && !dependencies.drawsAlone(op))
    return "must draw once for each element";
  Crossing crossing(op);
  std::optional<StringRef> obstacle = crossing.add({live.axes});
  if (!obstacle) {
    for (auto [need, cuts] : llvm::zip(needs, crossing.getNeeds()))
      if (!cuts.empty())
        need = {cuts[0].axes, live.rows};
    rowsByOp[op] = live;
    live.rows->savesFlops |= getFlops(op) != 0;
    return std::nullopt;
  }

  // A slice renumbers the rows, so its input has a set of its own.
  auto slice = dyn_cast<SliceOp>(op);
  std::optional<Axes> axes = asWholeAxes(shapeOf(op->getResult(0)), live.axes);
  if (!slice || !axes)
    return obstacle;
  needs[0] = {getWholeAxes(shapeOf(slice.getInput()), *axes),
              sets.getSliced(slice, *axes, live.rows)};
  return std::nullopt;
}

void Liveness::visitAttention(AttentionOp op, LiveRows live,
                              MutableArrayRef<LiveRows> needs) {
  ArrayRef<Extent> query = shapeOf(op.getQuery()), key = shapeOf(op.getKey());
  SubAxes queryAxes = getWholeAxes(query, {0, 1});
  SubAxes keyAxes = getWholeAxes(key, {0, 1});
  Visibility visibility = getVisibility(op);
  RowSet *queries = live.axes == queryAxes ? live.rows : nullptr;
  // Only as sequences can a library take padding on the left.
  if (!queries && !queryAxes.empty() && visibility.firstKeys)
    queries = sets.getAll(query[0] * query[1]);

  // Where queries and keys are the same tokens, one set serves every layer.
  bool isSelf =
      query[1] == key[1] && layers.lookup(op.getQuery().getDefiningOp()) ==
                                layers.lookup(op.getKey().getDefiningOp());
  RowSet *keys = nullptr;
  if (!visibility.hidesAny())
    noteEnd(live, "it stopped at the keys of " + describe(op) +
                      ", which no early mask hides");
  else if (isSelf)
    keys = queries ? sets.getClosure(op, visibility, queries) : nullptr;
  else if (!keyAxes.empty() &&
           (visibility.isGeneral() || visibility.keyLengths))
    keys = sets.getVisibleKeys(op, visibility);

  if (queries && keys && !visibility.isGeneral() && !op.getKeep()) {
    queries = isSelf ? keys : sets.getPrefix(op, queries);
    sequencesByOp[op] = {queries, keys};
  }
  if (queries)
    needs[0] = {queryAxes, queries};
  if (keys)
    needs[1] = needs[2] = {keyAxes, keys};
}

/// An operand that a mask hides is needed only where the mask lets it through.
void Liveness::narrowByGates(Operation *op, const LiveRows &live,
                             MutableArrayRef<LiveRows> needs) {
  for (auto [operand, need] : llvm::enumerate(needs)) {
    std::optional<Gate> gate = getGate(op, operand);
    if (!gate)
      continue;
    SubAxes axes = getWholeAxes(shapeOf(op->getResult(0)), gate->axes);
    bool isFiner = axes.size() > live.axes.size() &&
                   llvm::all_of(live.axes, [&](const SubAxis &part) {
                     return llvm::is_contained(axes, part);
                   });
    if (!isFiner)
      continue;
    need = {axes, sets.getGated(op, gate->mask, /*isZero=*/operand == 2)};
    rowsByOp.erase(op);
  }
}

/// A gather needs only the rows that it reads.
void Liveness::narrowByIndices(GatherOp op, LiveRows &need) {
  Axes axes;
  for (auto [axis, target] : llvm::enumerate(op.getInputAxes()))
    if (target < 0 || llvm::is_contained(op.getIndexAxes(), target))
      axes.push_back(static_cast<int64_t>(axis));
  SubAxes chosen = getWholeAxes(shapeOf(op.getInput()), axes);
  bool readsRows = std::ssize(axes) < rankOf(op.getInput());
  if (chosen.empty() || !readsRows ||
      (need && axes.size() == op.getIndices().size()))
    return;
  if (need)
    rowsByOp.erase(op);
  need = {chosen, sets.getGathered(op, axes)};
}

void Liveness::visit(Operation *op) {
  auto isNeeded = [&](Value result) { return demands.contains(result); };
  if (isRemovable(op) && llvm::none_of(op->getResults(), isNeeded))
    return;
  SmallVector<LiveRows, 3> needs(op->getNumOperands());
  if (op->getNumResults() && !usesLaterResults(op) && !unknown.contains(op)) {
    LiveRows live = uniteDemands(op->getResult(0));
    if (auto loss = dyn_cast<CrossEntropyOp>(op);
        loss && hasEarlyLabels(loss)) {
      Value labels = loss.getLabels();
      SubAxes axes = getWholeAxes(shapeOf(labels), getAxes(rankOf(labels)));
      RowSet *rows = sets.getLabelled(loss);
      live = {axes,
              live.axes == axes ? sets.getIntersection(rows, live.rows) : rows};
    }

    auto attention = dyn_cast<AttentionOp>(op);
    if (attention && crossesAttention && !attention.getQueryStarts()) {
      visitAttention(attention, live, needs);
    } else if (live) {
      std::optional<StringRef> obstacle = cross(op, live, needs);
      if (obstacle && !isa<BroadcastOp>(op))
        noteEnd(live, "it stopped at " + describe(op) + ", which " + *obstacle);
    }
    narrowByGates(op, live, needs);
    if (auto gather = dyn_cast<GatherOp>(op); gather && hasEarlyIndices(gather))
      narrowByIndices(gather, needs[0]);
  }
  for (auto [use, need] : llvm::zip(op->getOpOperands(), needs))
    if (use.get().getDefiningOp() && !isEarly(use.get()))
      demands[use.get()].push_back({&use, need});
}
