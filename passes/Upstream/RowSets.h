// Sets of rows that only the batch reveals, and the ops that compute them.

#ifndef HEADWATER_PASSES_UPSTREAM_ROWSETS_H
#define HEADWATER_PASSES_UPSTREAM_ROWSETS_H

#include "Dependencies.h"
#include "Report.h"
#include "Selection.h"

#include <deque>
#include <map>

namespace headwater::upstream {

/// What decides the keys that the queries of an attention see. Its values are
/// all known before any heavy work.
struct Visibility {
  /// The general form. Either may be null.
  mlir::Value mask, bias;
  double maskValue = 0;
  bool zeroEmptyRows = false, isDouble = false;
  /// The form for libraries.
  bool causal = false;
  mlir::Value keyLengths, firstKeys;
  /// The scores' shape: [batch, head, query, key].
  graph::Shape shape;

  bool operator==(const Visibility &) const = default;
  bool isGeneral() const { return mask || bias; }
  bool hidesAny() const { return isGeneral() || causal || keyLengths; }
};

/// Why rows are dropped, and what came of it.
struct Cause {
  /// A cross-entropy, an attention, or an op that applies a mask.
  mlir::Operation *op;
  Report report = {};
};

struct RowSet {
  /// A vector of i1, which is true for the rows in the set.
  mlir::Value mask;
  /// Null for a set that is not worth packing alone, such as a slice's.
  Cause *cause = nullptr;
  /// Whether a product needs only these rows.
  bool savesFlops = false;

  llvm::SmallPtrSet<const RowSet *, 2> subsets = {};
  /// The rows see no others in a self-attention with these.
  llvm::SmallVector<Visibility, 0> closedUnder = {};
  /// If the rows are the first ones of each sequence: how many, as i64[batch].
  mlir::Value lengths = {};
  /// With an attention's `firstKeys`, the sequences start there, and `inside`
  /// is the mask of their rows. Any others are packed after all of those, where
  /// a ragged attention gives zeros.
  mlir::Value firstKeys = {}, inside = {};

  /// These exist once the set is packed. `index` lists its rows, and then
  /// repeats the last one up to the capacity. `position` gives each row's place
  /// in that list, and some place to the rows that have none. `isLive` is false
  /// for the list's repeats.
  mlir::Value index = {}, position = {}, isLive = {};

  bool contains(const RowSet *other) const {
    return other == this || subsets.contains(other);
  }
};

/// Makes sets, each once. Their ops go before one op, and are left for the
/// caller to erase if they are not used.
class RowSets {
public:
  RowSets(mlir::Operation *before, Dependencies &dependencies, bool bucket)
      : b(before), dependencies(dependencies), bucket(bucket) {}

  RowSet *getAll(Extent count);
  /// The rows whose label is not the one to ignore.
  RowSet *getLabelled(graph::CrossEntropyOp op);
  /// The rows in which `gate`, which `op` applies, is zero or is not.
  RowSet *getGated(mlir::Operation *op, mlir::Value gate, bool isZero);
  /// The positions that `op` reads along `axes` of its input, which are those
  /// that its indices choose or share.
  RowSet *getGathered(graph::GatherOp op, llvm::ArrayRef<int64_t> axes);
  /// The positions that `op` reads along `axes` for the result's `rows`, or for
  /// all if that is null.
  RowSet *getSliced(graph::SliceOp op, llvm::ArrayRef<int64_t> axes,
                    RowSet *rows);
  /// The rows of `shape` whose coordinates along `axes` are in `rows`.
  RowSet *getRepeated(RowSet *rows, llvm::ArrayRef<Extent> shape,
                      llvm::ArrayRef<int64_t> axes);
  RowSet *getUnion(llvm::ArrayRef<RowSet *> sets);
  RowSet *getIntersection(RowSet *lhs, RowSet *rhs);

  /// The keys that some query may see.
  RowSet *getVisibleKeys(graph::AttentionOp op, const Visibility &visibility);
  /// A superset of `rows` whose queries see only keys in it. In the form for
  /// libraries, it has `lengths`.
  RowSet *getClosure(graph::AttentionOp op, const Visibility &visibility,
                     RowSet *rows);
  /// `rows`, and each sequence's rows from its start up to its last one among
  /// them, of which there is at least one.
  RowSet *getPrefix(graph::AttentionOp op, RowSet *rows);

  /// A count that is 1 if every sequence has as many queries, and as many keys
  /// that `keyLengths` shows, as the two `bounds`. Otherwise it is 0.
  Extent getUnpadded(RowSet *queries, RowSet *keys, mlir::Value keyLengths,
                     llvm::ArrayRef<Extent> bounds);

  /// The cut that stores just `rows` along `axes`.
  Cut pack(RowSet *rows, llvm::ArrayRef<SubAxis> axes);

  /// Builds among the sets' own ops.
  graph::GraphBuilder &getBuilder() { return b; }
  const std::deque<Cause> &getCauses() const { return causes; }

private:
  using Key = std::vector<const void *>;

  RowSet *add(mlir::Value mask, Cause *cause,
              llvm::ArrayRef<RowSet *> subsets = {});
  RowSet *addPrefix(graph::AttentionOp op, graph::Array ends, Extent maxLength,
                    RowSet *subset = nullptr);
  Cause *addCause(mlir::Operation *op);
  /// The entry of the cache for a kind of set and its ingredients.
  RowSet *&lookUp(char kind, const Key &ingredients);
  const void *keyOf(llvm::ArrayRef<Extent> extents);
  const void *keyOf(llvm::ArrayRef<int64_t> numbers);
  const void *keyOf(const Visibility &visibility);

  graph::Array getCapacity(graph::Array count, Extent rows);

  graph::GraphBuilder b;
  Dependencies &dependencies;
  bool bucket;
  std::deque<RowSet> sets;
  std::deque<Cause> causes;
  std::deque<Visibility> visibilities;
  std::map<std::pair<char, Key>, RowSet *> cache;
  std::map<Key, Extent> unpadded;
};

} // namespace headwater::upstream

#endif // HEADWATER_PASSES_UPSTREAM_ROWSETS_H
