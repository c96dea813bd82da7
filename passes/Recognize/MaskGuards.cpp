#include "Recognize/MaskGuards.h"
#include "Upstream/Dependencies.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

Array graph::addTerms(GraphBuilder &b, ArrayRef<Value> terms,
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

void graph::assumeAll(Array condition, StringRef description) {
  GraphBuilder &b = condition.getBuilder();
  Array all = b.reduce(Reduction::Min, condition, getAxes(rankOf(condition)));
  b.create<AssumeOp>(all, description);
}

Extent graph::readCount(Array value, StringRef stem) {
  GraphBuilder &b = value.getBuilder();
  Extent count = upstream::Dependencies(*b.getInsertionBlock()).makeCount(stem);
  b.create<ReadExtentOp>(b.cast(value, b.getI64Type()), count);
  return count;
}

static std::string describe(MaskForm form) {
  SmallVector<StringRef> hidden;
  if (form.causal)
    hidden.push_back("the future");
  if (form.hasWindow)
    hidden.push_back("what is outside of a window");
  if (form.isPadded)
    hidden.push_back(form.firstKeys ? "padding on either side"
                                    : "padding on the right");
  if (form.hasDocuments)
    hidden.push_back("other documents");
  return "attention hides " +
         (hidden.empty() ? "nothing" : "only " + llvm::join(hidden, " and "));
}

namespace {
struct Documents {
  /// As in MaskSizes.
  Array starts;
  /// For each query, where in its row its document begins and ends.
  Array begin, end;
};
} // namespace

/// A document starts at each query that is its own first key.
static Documents findDocuments(Array firstKeys) {
  GraphBuilder &b = firstKeys.getBuilder();
  ArrayRef<Extent> rows = shapeOf(firstKeys);
  Extent total = product(rows);
  Type i32 = b.getI32Type();
  Array query = b.reshape(b.cast(b.iota(rows, kQuery), i32), total);
  Array isFirst = equal(b.reshape(firstKeys, total), query) | equal(query, 0);
  Array number = b.make<CumSumOp>(b.cast(isFirst, b.getI64Type()), 0,
                                  /*reverse=*/false) -
                 1;
  Array position = b.cast(b.iota(total), i32);
  Array starts = b.scatter(
      b.splatExtent(total, typeOf(position).withShape(total + 1)), position,
      where(isFirst, number, -1), -1, 0, Combiner::Assign, Bounds::Skip);
  auto findInRow = [&](Array index) {
    return b.reshape(b.take(starts, index, 0) - position + query, rows);
  };
  return {starts, findInRow(number), findInRow(number + 1)};
}

/// 1, 2, 3, ... along an axis, as i32.
static Array countTo(GraphBuilder &b, ArrayRef<Extent> shape, int64_t axis) {
  return b.broadcast(b.cast(b.iota(shape[axis]), b.getI32Type()) + 1, shape,
                     axis);
}

/// One more than the last key that each row shows, or 0.
static Array findEnds(Array isVisible) {
  GraphBuilder &b = isVisible.getBuilder();
  Array keys = countTo(b, shapeOf(isVisible), kKey);
  return b.reduce(Reduction::Max, where(isVisible, keys, 0), kKey);
}

/// The first query that is its own last key. One before it may see no key, or
/// have been given them all.
Array graph::findFirstKeys(Array mask) {
  GraphBuilder &b = mask.getBuilder();
  ArrayRef<Extent> rows = shapeOf(mask).drop_back();
  Array queries = countTo(b, rows, kQuery);
  Array last = b.splatExtent(rows[kQuery], typeOf(queries));
  Array isOwn = equal(findEnds(equal(mask, 0)), queries);
  return b.reduce(Reduction::Min, where(isOwn, queries, last),
                  {kHead, kQuery}) -
         1;
}

/// For each of `rows`, whether its query lies before its first key.
static Array isInPadding(Array firstKeys, ArrayRef<Extent> rows) {
  GraphBuilder &b = firstKeys.getBuilder();
  return lessOrEqual(countTo(b, rows, kQuery),
                     b.broadcast(firstKeys, rows, kBatch));
}

void graph::guardEmptyRows(Array mask, Array firstKeys, double most) {
  Array best = mask.getBuilder().reduce(Reduction::Max, mask, kKey);
  Array isSeeing = ~isInPadding(firstKeys, shapeOf(best));
  assumeAll(isSeeing | lessOrEqual(best, most),
            "a query in the padding on the left sees no key");
}

MaskSizes graph::guardMask(Array mask, MaskForm form) {
  GraphBuilder &b = mask.getBuilder();
  ArrayRef<Extent> shape = shapeOf(mask), rows = shape.drop_back();
  Type i32 = b.getI32Type();

  // A row shows just a run of n keys if n are visible, and its ends are those
  // of the run. A key that is neither visible nor hidden spoils the count.
  Array isVisible = equal(mask, 0), keys = countTo(b, shape, kKey);
  Array end = findEnds(isVisible);
  Array spoils = ~(isVisible | lessOrEqual(mask, kHidden));
  Array shown = b.cast(isVisible, i32);
  Array count = b.sum(shown - b.cast(spoils, i32), kKey);

  auto findStart = [&] {
    return b.reduce(Reduction::Min, where(isVisible, keys - 1, INT32_MAX),
                    kKey);
  };

  MaskSizes sizes;
  Array least = b.splatLike(0, end);
  Array expected = b.splatExtent(shape[kKey], typeOf(end));
  if (form.firstKeys) {
    least = b.broadcast(form.firstKeys, rows, kBatch);
    Array isSkipped = isInPadding(form.firstKeys, rows);
    end = where(isSkipped, 0, end);
    count = where(isSkipped, 0, count);
  }
  if (form.isPadded) {
    Array longest = b.reduce(Reduction::Max, end, {kHead, kQuery});
    sizes.lengths =
        form.firstKeys ? max(longest, form.firstKeys + 1) : max(longest, 1);
    expected = b.broadcast(sizes.lengths, rows, kBatch);
  }
  if (form.hasDocuments) {
    Documents documents = findDocuments(findStart());
    sizes.starts = documents.starts;
    least = documents.begin;
    expected = documents.end;
  }
  Array queries = countTo(b, rows, kQuery);
  if (form.causal)
    expected = min(expected, queries);
  bool measuresWindow = form.hasWindow || form.hasDocuments;
  if (!measuresWindow && !form.firstKeys) {
    Array isAtEnd = equal(end, expected);
    assumeAll(isAtEnd & equal(count, expected), describe(form));
    return sizes;
  }

  // Any row that the window cuts short shows how far it reaches.
  auto measure = [&](Array isCut, Array reach) {
    Array reaches = where(less(0, end) & isCut, reach, 0);
    return max(b.reduce(Reduction::Max, reaches, getAxes(std::ssize(rows))), 0);
  };
  auto spread = [&](Array scalar) { return b.broadcast(scalar, rows, {}); };
  Array start = findStart(), first = least;
  if (measuresWindow) {
    sizes.before = measure(less(least, start), queries - start);
    Array before = spread(sizes.before);
    first = where(equal(before, 0), least, max(queries - before, least));
  }
  if (!form.causal) {
    sizes.after = measure(less(end, expected), end - queries + 1);
    Array after = spread(sizes.after);
    expected =
        where(equal(after, 0), expected, min(expected, queries - 1 + after));
  }
  Array hasEnds = equal(start, first);
  hasEnds = hasEnds & equal(end, expected);
  hasEnds = where(less(first, expected), hasEnds, equal(end, 0));
  assumeAll(hasEnds & equal(count, max(expected - first, 0)), describe(form));
  return sizes;
}

void graph::guardAlibi(GraphBuilder &b, Value term, ArrayRef<Extent> scores,
                       ArrayRef<float> slopes, Array lengths, Array firstKeys) {
  Axes full = {kHead, kKey};
  if (lengths && shapeOf(lengths)[0] != 1)
    full.push_back(kBatch);
  Array actual = addTerms(b, term, scores, full);
  ArrayRef<Extent> shape = shapeOf(actual);
  Array key = b.iota(shape, kKey);
  Array slope = b.constant(DenseElementsAttr::get(
      RankedTensorType::get(std::ssize(slopes), b.getF32Type()), slopes));
  auto spread = [&](Array bounds) {
    return b.broadcastTo(b.reshape(b.cast(bounds, b.getI64Type()),
                                   {shapeOf(bounds)[0], 1, 1, 1}),
                         shape);
  };
  Array base = b.broadcastTo(b.sliceAxis(actual, kKey, 0, 1), shape);
  Array distance = key;
  if (firstKeys) {
    distance = key - spread(firstKeys);
    base = b.unreduce(b.sum(where(equal(distance, 0), actual, 0), kKey), shape,
                      kKey);
  }
  Array error = actual - base -
                b.cast(max(distance, 0), b.getF32Type()) *
                    b.broadcast(slope, shape, kHead);

  // A few times the rounding error of the largest term.
  Array tolerance = b.splatExtent(shape[kKey] + 100, typeOf(error)) * 2e-6;
  Array fits = lessOrEqual(-tolerance, error);
  if (lengths)
    fits = fits | lessOrEqual(spread(lengths), key);
  if (firstKeys)
    fits = fits | less(distance, 0);
  if (shape[kQuery] != 1)
    fits = fits | less(b.iota(shape, kQuery), key);
  assumeAll(fits & lessOrEqual(error, tolerance), "attention's bias is ALiBi");
}

void graph::guardWindows(Block &body) {
  constexpr StringLiteral description = "every query's window holds a key";
  // The guard reads what gives the count, and so shares its wait.
  DenseMap<Extent, Value> counts;
  for (Operation &op : llvm::make_early_inc_range(body)) {
    if (auto read = dyn_cast<ReadExtentOp>(op))
      counts[read.getCount()] = read.getValue();
    auto attention = dyn_cast<AttentionOp>(op);
    if (auto guard = dyn_cast<AssumeOp>(op);
        guard && guard.getDescription() == description)
      guard.erase();
    if (!attention || !attention.getWindow() || !attention.getKeyLengths() ||
        attention->use_empty())
      continue;

    GraphBuilder b(attention);
    Array keys = b(attention.getKeyLengths());
    Array queries =
        b.splatExtent(shapeOf(attention.getQuery())[1], typeOf(keys));
    if (Value starts = attention.getQueryStarts())
      queries = b.sliceAxis(starts, 0, 1, shapeOf(keys)[0]) -
                b.sliceAxis(starts, 0, 0, shapeOf(keys)[0]);
    Extent reach = attention.getWindow()->front();
    Value given = counts.lookup(reach);
    Array before = b.broadcastTo(
        b.cast(given ? given : b.extent(reach), elementTypeOf(keys)),
        shapeOf(keys));
    Array isOpen = equal(before, 0);
    assumeAll(isOpen | less(queries - keys, before), description);
  }
}
