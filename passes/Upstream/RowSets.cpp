// Row masks from labels, indices and attention masks, all in primitives.

#include "RowSets.h"

#include <cmath>

using namespace mlir;
using namespace headwater::graph;
using namespace headwater::upstream;

/// A score that starts this far below the largest of its row has a weight of
/// exactly zero. It is half of the mildest mask in common use.
static constexpr double kHiddenBelow = 5000;

/// How many different masks one set is kept closed under.
static constexpr size_t kMaxMasks = 4;

RowSet *RowSets::add(Value mask, Cause *cause, ArrayRef<RowSet *> subsets) {
  RowSet &set = sets.emplace_back(
      RowSet{b.reshape(mask, typeOf(mask).getNumElements()), cause});
  for (RowSet *subset : subsets) {
    set.subsets.insert(subset);
    set.subsets.insert_range(subset->subsets);
  }
  return &set;
}

Cause *RowSets::addCause(Operation *op) {
  return &causes.emplace_back(Cause{op});
}

RowSet *&RowSets::lookUp(char kind, const Key &ingredients) {
  return cache[{kind, ingredients}];
}

const void *RowSets::keyOf(ArrayRef<Extent> extents) {
  return ExtentsAttr::get(b.getContext(), extents).getAsOpaquePointer();
}

const void *RowSets::keyOf(ArrayRef<int64_t> numbers) {
  return b.getDenseI64ArrayAttr(numbers).getAsOpaquePointer();
}

const void *RowSets::keyOf(const Visibility &visibility) {
  auto found = llvm::find(llvm::reverse(visibilities), visibility);
  return found != visibilities.rend() ? &*found
                                      : &visibilities.emplace_back(visibility);
}

static Array getNonZero(GraphBuilder &b, Value value) {
  return b.cast(value, b.getI1Type());
}

RowSet *RowSets::getAll(Extent count) {
  RowSet *&set = lookUp('a', {keyOf(Shape{count})});
  if (!set)
    set = add(b.splat(1, ArrayType::get(count, b.getI1Type())), nullptr);
  return set;
}

RowSet *RowSets::getLabelled(CrossEntropyOp op) {
  Value labels = op.getLabels();
  int64_t ignored = op.getIgnoreIndexAttr().getInt();
  RowSet *&set = lookUp('l', {labels.getImpl(), keyOf(Axes{ignored})});
  if (set)
    return set;
  b.setLoc(op.getLoc());
  Array isIgnored = equal(b(labels), b.splatExtent(ignored, typeOf(labels)));
  return set = add(~isIgnored, addCause(op));
}

RowSet *RowSets::getGated(Operation *op, Value gate, bool isZero) {
  RowSet *&set = lookUp(isZero ? '0' : '1', {gate.getImpl()});
  if (set)
    return set;
  b.setLoc(op->getLoc());
  Array isOpen = getNonZero(b, gate);
  return set = add(isZero ? ~isOpen : isOpen, addCause(op));
}

RowSet *RowSets::getGathered(GatherOp op, ArrayRef<int64_t> axes) {
  SmallVector<Value> indices(op.getIndices());
  ArrayRef<int64_t> indexAxes = op.getIndexAxes();
  if (auto promise = indices[0].getDefiningOp<LiveIndexOp>())
    indices[0] = promise.getIndex();
  // A packed set's index is the start of a list that holds no other rows. The
  // list does not wait for the count, so both counts can be read at once.
  if (auto slice = indices[0].getDefiningOp<SliceOp>();
      slice && indices.size() == 1 && axes.size() == 1 &&
      slice.getInput().getDefiningOp<ScatterOp>())
    indices[0] = slice.getInput();

  Shape shape = select(shapeOf(op.getInput()), axes);
  auto inputAxes = llvm::map_to_vector(axes, [&](int64_t axis) -> int64_t {
    int64_t target = op.getInputAxes()[axis];
    return target < 0 ? -1 : llvm::find(indexAxes, target) - indexAxes.begin();
  });
  Key key = {keyOf(shape), keyOf(inputAxes)};
  for (Value index : indices)
    key.push_back(index.getImpl());
  RowSet *&set = lookUp('g', key);
  if (set)
    return set;

  // The gather itself reports an index that is out of range.
  b.setLoc(op.getLoc());
  Value *index = indices.begin();
  for (auto [target, extent] : llvm::zip(inputAxes, shape)) {
    if (target >= 0)
      continue;
    Array given = b(*index);
    *index++ = where(less(given, 0),
                     given + b.splatExtent(extent, typeOf(given)), given);
  }
  Type type = b.getF32Type();
  Array reads = b.scatter(b.splat(0, ArrayType::get(shape, type)),
                          b.splat(1, typeOf(indices[0]).withElementType(type)),
                          indices, inputAxes, getAxes(rankOf(indices[0])),
                          Combiner::Add, Bounds::Skip);
  return set = add(getNonZero(b, reads), nullptr);
}

RowSet *RowSets::getSliced(SliceOp op, ArrayRef<int64_t> axes, RowSet *rows) {
  b.setLoc(op.getLoc());
  auto type =
      ArrayType::get(select(op.getType().getShape(), axes), b.getI1Type());
  Array kept = rows ? b.reshape(rows->mask, type.getShape()) : b.splat(1, type);
  auto steps = llvm::map_to_vector(
      axes, [&](int64_t axis) { return op.getSteps()[axis]; });
  Shape shape = select(shapeOf(op.getInput()), axes);
  Shape starts = select(op.getStarts(), axes);
  RowSet *&set = lookUp('s', {rows, keyOf(type.getShape()), keyOf(shape),
                              keyOf(starts), keyOf(steps)});
  if (!set)
    set = add(b.pad(kept, shape, starts, steps), rows ? rows->cause : nullptr);
  return set;
}

RowSet *RowSets::getRepeated(RowSet *rows, ArrayRef<Extent> shape,
                             ArrayRef<int64_t> axes) {
  RowSet *&set = lookUp('r', {rows, keyOf(shape), keyOf(axes)});
  if (!set)
    set = add(
        b.broadcast(b.reshape(rows->mask, select(shape, axes)), shape, axes),
        rows->cause);
  return set;
}

RowSet *RowSets::getUnion(ArrayRef<RowSet *> all) {
  RowSet *largest = *llvm::max_element(all, [](RowSet *lhs, RowSet *rhs) {
    return lhs->subsets.size() < rhs->subsets.size();
  });
  SetVector<RowSet *> parts;
  parts.insert(largest);
  for (RowSet *part : all)
    if (!largest->contains(part))
      parts.insert(part);
  if (parts.size() == 1)
    return largest;

  Key key(parts.begin(), parts.end());
  llvm::sort(key);
  RowSet *&set = lookUp('|', key);
  if (set)
    return set;
  Array mask;
  Cause *cause = nullptr;
  for (RowSet *part : parts) {
    mask = mask ? mask | b(part->mask) : b(part->mask);
    cause = cause ? cause : part->cause;
  }
  return set = add(mask, cause, parts.getArrayRef());
}

RowSet *RowSets::getIntersection(RowSet *lhs, RowSet *rhs) {
  RowSet *&set = lookUp('&', {lhs, rhs});
  if (!set)
    set = add(b(lhs->mask) & b(rhs->mask), lhs->cause);
  return set;
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

/// A mask or bias as [batch, head, query, key], with only one head if all are
/// alike.
static Value dropEqualHeads(GraphBuilder &b, Value value) {
  auto broadcast = value.getDefiningOp<BroadcastOp>();
  if (!broadcast || llvm::is_contained(broadcast.getAxes(), 1))
    return value;
  Shape shape(shapeOf(value));
  shape[1] = 1;
  return b.broadcast(broadcast.getInput(), shape, broadcast.getAxes());
}

/// What the scores start from, as [batch, head or 1, query, key].
static Array getBaseScores(GraphBuilder &b, const Visibility &visibility) {
  Value mask = visibility.mask ? dropEqualHeads(b, visibility.mask) : nullptr;
  Value bias = visibility.bias ? dropEqualHeads(b, visibility.bias) : nullptr;
  Shape shape = visibility.shape;
  if ((!mask || shapeOf(mask)[1] == 1) && (!bias || shapeOf(bias)[1] == 1))
    shape[1] = 1;

  Type type = visibility.isDouble ? b.getF64Type() : Type(b.getF32Type());
  Array scores = bias ? b.broadcastTo(b.cast(bias, type), shape)
                      : b.splat(0, ArrayType::get(shape, type));
  return mask ? where(b.broadcastTo(mask, shape), scores, visibility.maskValue)
              : scores;
}

/// The keys, as [batch, key], that have a weight for one of `queries`, which is
/// null for all.
static Array getSeenKeys(GraphBuilder &b, const Visibility &visibility,
                         Value queries) {
  // Scores matter in comparison with the largest of their row. So a query whose
  // keys are all masked sees them all.
  Array scores = getBaseScores(b, visibility);
  ArrayRef<Extent> shape = shapeOf(scores);
  Array least = b.reduce(Reduction::Max, scores, 3) - kHiddenBelow;
  Array sees = ~less(scores, b.unreduce(least, shape, 3));
  if (visibility.zeroEmptyRows)
    sees = sees & ~equal(scores, -INFINITY);
  if (queries)
    sees = sees & b.broadcast(b.reshape(queries, select(shape, {0, 2})), shape,
                              {0, 2});
  return b.reduce(Reduction::Max, sees, {1, 2});
}

RowSet *RowSets::addPrefix(AttentionOp op, Array ends, Extent maxLength,
                           RowSet *subset) {
  Value firstKeys = op.getFirstKeys();
  Array first = firstKeys ? b.cast(firstKeys, b.getI64Type()) : Array();
  ends = min(first ? max(ends, first + 1) : max(ends, 1),
             b.splatExtent(maxLength, typeOf(ends)));
  Shape shape = {shapeOf(ends)[0], maxLength};
  Array inside = less(b.iota(shape, 1), b.broadcast(ends, shape, 0));
  if (first)
    inside =
        inside & lessOrEqual(b.broadcast(first, shape, 0), b.iota(shape, 1));
  RowSet *set = add(inside, addCause(op),
                    subset ? ArrayRef(subset) : ArrayRef<RowSet *>());
  set->lengths = first ? ends - first : ends;
  if (first) {
    set->firstKeys = firstKeys;
    set->inside = set->mask;
    if (subset)
      set->mask = b(set->inside) | b(subset->mask);
  }
  return set;
}

/// One more than the position of each sequence's last row, or 0.
static Array getEnds(GraphBuilder &b, RowSet *rows, ArrayRef<Extent> shape) {
  return b.reduce(Reduction::Max,
                  where(b.reshape(rows->mask, shape), b.iota(shape, 1) + 1, 0),
                  1);
}

RowSet *RowSets::getPrefix(AttentionOp op, RowSet *rows) {
  ArrayRef<Extent> shape = shapeOf(op.getQuery()).take_front(2);
  if (rows->lengths && shapeOf(rows->lengths)[0] == shape[0] &&
      rows->firstKeys == op.getFirstKeys())
    return rows;
  RowSet *&set = lookUp('p', {rows, keyOf(shape), op.getFirstKeys().getImpl()});
  b.setLoc(op.getLoc());
  if (set)
    return set;
  Array ends = getEnds(b, rows, shape);
  if (bucket) {
    // Attention gains more by whole sequences than a few rows cost, such as the
    // last ones, which have no next token to predict.
    Array whole = b.extent(shape[1]);
    Array spared = b.extent(ceilDiv(shape[1], 128));
    ends = where(lessOrEqual(whole - spared, b.reduce(Reduction::Min, ends, 0)),
                 whole, ends);
  }
  return set = addPrefix(op, ends, shape[1], rows);
}

RowSet *RowSets::getVisibleKeys(AttentionOp op, const Visibility &visibility) {
  RowSet *&set = lookUp('k', {keyOf(visibility)});
  if (set)
    return set;
  b.setLoc(op.getLoc());
  if (visibility.isGeneral())
    return set = add(getSeenKeys(b, visibility, nullptr), addCause(op));
  set = addPrefix(op, b.cast(visibility.keyLengths, b.getI64Type()),
                  visibility.shape[3]);
  Visibility self = visibility;
  self.shape[2] = self.shape[3];
  set->closedUnder = {self};
  return set;
}

RowSet *RowSets::getClosure(AttentionOp op, const Visibility &visibility,
                            RowSet *rows) {
  if (visibility.causal)
    return getPrefix(op, rows);
  if (llvm::is_contained(rows->closedUnder, visibility))
    return rows;
  RowSet *&set = lookUp('c', {rows, keyOf(visibility)});
  if (set)
    return set;
  b.setLoc(op.getLoc());
  Shape shape = select(visibility.shape, {0, 2});
  if (!visibility.isGeneral()) {
    Array ends = getEnds(b, rows, shape);
    Array keys = b.cast(visibility.keyLengths, b.getI64Type());
    set =
        addPrefix(op, where(less(0, ends), max(ends, keys), 0), shape[1], rows);
    set->closedUnder = {visibility};
    return set;
  }

  // Layers that take turns between masks come to share one set.
  SmallVector<Visibility, 0> masks = {visibility};
  for (const Visibility &other : rows->closedUnder)
    if (other.isGeneral() && masks.size() < kMaxMasks &&
        select(other.shape, {0, 2}) == shape)
      masks.push_back(other);
  auto grow = [&](Array queries) {
    Array all = queries;
    for (const Visibility &mask : masks)
      all = all | getSeenKeys(b, mask, queries);
    return all;
  };
  auto findLeaks = [&](Array tokens) {
    return b.broadcast(b.reduce(Reduction::Max, grow(tokens) & ~tokens, 1),
                       shape, 0);
  };
  // One step reaches all that a causal or padding mask ever will. A sequence in
  // which a second step finds more, as under a sliding window, takes each key
  // that is not always masked. If even those see others, it is kept whole.
  Array once = grow(b.reshape(rows->mask, shape)), unmasked = once;
  for (const Visibility &mask : masks)
    unmasked = unmasked | b.reduce(Reduction::Max,
                                   less(-kHiddenBelow, getBaseScores(b, mask)),
                                   {1, 2});
  set = add(once | (findLeaks(once) & (unmasked | findLeaks(unmasked))),
            addCause(op), rows);
  set->closedUnder = masks;
  return set;
}

//===----------------------------------------------------------------------===//
// Packing
//===----------------------------------------------------------------------===//

/// Rounds up to a power of two that is at least 8, and at most 1/32 of `count`
/// or 1/128 of `rows`. The latter keeps a sparse set from having many sizes.
Array RowSets::getCapacity(Array count, Extent rows) {
  SmallVector<int64_t> powers;
  for (int64_t power = 8; power < Extent::kMaxSymbol; power *= 2)
    powers.push_back(power);
  Array steps = b.constant(cast<DenseElementsAttr>(b.getI64TensorAttr(powers)));
  Array limit = max(count / 32, b.extent(floorDiv(rows, 128)));
  Array step =
      b.reduce(Reduction::Max, where(lessOrEqual(steps, limit), steps, 8), 0);
  return (count + step - 1) / step * step;
}

Extent RowSets::getUnpadded(RowSet *queries, RowSet *keys, Value keyLengths,
                            ArrayRef<Extent> bounds) {
  Key key = {queries, keys, keyLengths.getImpl(), keyOf(bounds)};
  auto [known, isNew] = unpadded.try_emplace(key);
  if (!isNew)
    return known->second;
  Array seen = b(keys->lengths);
  if (keyLengths)
    seen = min(seen, b.cast(keyLengths, b.getI64Type()));
  Array isWhole = equal(b(queries->lengths), b.extent(bounds[0])) &
                  equal(seen, b.extent(bounds[1]));
  known->second = dependencies.makeCount("unpadded");
  b.create<ReadExtentOp>(
      b.cast(b.reduce(Reduction::Min, isWhole, 0), b.getI64Type()),
      known->second);
  return known->second;
}

Cut RowSets::pack(RowSet *rows, ArrayRef<SubAxis> axes) {
  if (!rows->index) {
    b.setLoc(rows->cause->op->getLoc());
    Array mask = b(rows->mask);
    Extent length = shapeOf(mask)[0];
    Array ones = b.cast(mask, b.getI64Type()), all = b.iota(length);
    Array place = b.make<CumSumOp>(ones, 0, /*reverse=*/false) - 1;
    if (rows->inside && rows->inside != rows->mask) {
      Array inside = b.cast(rows->inside, b.getI64Type());
      Array before = b.make<CumSumOp>(inside, 0, /*reverse=*/false);
      Array after = b.broadcast(b.sumAll(inside), length, {}) - before;
      place = where(b(rows->inside), before - 1, place + after);
    }

    // Spare rows repeat a real one, so they are as finite as it is. Nothing
    // reads what comes of them, so their gradient is zero.
    Array last = b.reduce(Reduction::Max, where(mask, all, 0), 0);
    Array list =
        b.scatter(b.broadcast(last, length, {}), all, where(mask, place, -1),
                  -1, 0, Combiner::Assign, Bounds::Skip);

    Array size = max(b.sumAll(ones), 1);
    Extent count = dependencies.makeCount(
        isa<CrossEntropyOp>(rows->cause->op) ? "labelled" : "tokens");
    b.create<ReadExtentOp>(
        min(bucket ? getCapacity(size, length) : size, b.extent(length)),
        count);
    rows->index = b.sliceAxis(list, 0, 0, count);
    rows->position = max(place, 0);
    rows->isLive = less(b.iota(count), b.sumAll(ones));
  }
  return {SubAxes(axes), {}, {{0, shapeOf(rows->index)[0], 1, rows->index}}};
}
