// Chooses between storing a value and computing it again, by the bytes moved.
//
// The choice may err towards storing: a root whose users all end up in its own
// kernel is never written.

#include "Fuse.h"

#include "llvm/ADT/MapVector.h"

#include <numeric>

using namespace mlir;
using namespace headwater;
using namespace headwater::fuse;
using namespace headwater::graph;

/// Limits on what is computed again for one value.
static constexpr size_t kMostOps = 96, kMostSharedOps = 48, kMostInputs = 12;
/// Sums of scalars, such as the gradient's norm, have very many terms.
static constexpr size_t kMostScalarInputs = 90;
/// In simple ops, the cost of a division or a math function.
static constexpr unsigned kCostly = 4;

bool fuse::isFusible(Operation *op) {
  if (op->hasTrait<Pointwise>())
    return !op->hasTrait<Composite>();
  if (auto constant = dyn_cast<ConstantOp>(op))
    return constant.getValue().isSplat() && !constant.getValue().empty();
  return isa<ExtentOp, IotaOp, RandomMaskOp, RandomUniformOp, BroadcastOp,
             ReshapeOp, TransposeOp, SliceOp, PadOp, ConcatOp, GatherOp,
             ScatterOp, ReduceOp, CumSumOp, ArgSortOp, MatMulOp,
             plan::PartialReduceOp, plan::PlaceOp>(op);
}

bool Storage::isStored(Value value) const {
  Operation *op = value.getDefiningOp();
  return !op || roots.contains(op) || !isFusible(op);
}

static double estimateBytes(Value value) {
  return typeOf(value).getNumBytes().estimate();
}

/// Whether storing the op's operand is always at least as good.
static bool onlyWidens(Operation *op) {
  return isa<BroadcastOp, ReshapeOp>(op) ||
         (isa<CastOp>(op) &&
          estimateBytes(op->getOperand(0)) <= estimateBytes(op->getResult(0)));
}

/// Whether each element of the operand is read several times.
static bool repeats(OpOperand &use) {
  constexpr double several = 4;
  Operation *op = use.getOwner();
  return isa<MatMulOp, ArgSortOp>(op) ||
         (isa<BroadcastOp, GatherOp>(op) &&
          countOf(op->getResult(0)).estimate() >=
              several * countOf(use.get()).estimate());
}

/// Whether the op repeats its operand for many rows, and keeps its last axis.
static bool repeatsOverRows(Operation *op) {
  constexpr double many = 48;
  auto broadcast = dyn_cast<BroadcastOp>(op);
  return broadcast &&
         llvm::is_contained(broadcast.getAxes(), rankOf(broadcast) - 1) &&
         countOf(broadcast).estimate() >=
             many * countOf(broadcast.getInput()).estimate();
}

/// How often each element of the operand is read from memory.
static double countReads(OpOperand &use) {
  Operation *op = use.getOwner();
  double ratio = countOf(op->getResult(0)).estimate() /
                 std::max(countOf(use.get()).estimate(), 1.0);
  // A gather may read an element many times, and far apart.
  if (isa<GatherOp>(op) && use.getOperandNumber() == 0)
    return ratio;
  // A table that every sample reads in turn, as that of the positions, does not
  // stay in a processor's own cache. The common one is twice as fast as memory.
  constexpr double nearBytes = 256 << 10;
  auto broadcast = dyn_cast<BroadcastOp>(op);
  bool isTable =
      broadcast && estimateBytes(use.get()) > nearBytes &&
      broadcast.getAxes().front() + rankOf(use.get()) == rankOf(broadcast);
  return isTable ? std::max(ratio / 2, 1.0) : 1;
}

/// Whether the op picks single elements from long rows. Its users should not
/// keep those rows alive.
static bool picksFew(Operation *op) {
  auto gather = dyn_cast<GatherOp>(op);
  return gather && !gather.getInputAxes().empty() &&
         gather.getInputAxes().front() >= 0 &&
         gather.getInputAxes().back() < 0 &&
         countOf(gather).estimate() < countOf(gather.getInput()).estimate() / 4;
}

/// Whether the op gives narrow indices, which only pay if they are stored.
static bool narrowsIndices(Operation *op) {
  return elementTypeOf(op->getResult(0)).isInteger(16) &&
         llvm::any_of(op->getUses(), [](OpOperand &use) {
           unsigned first = isa<ScatterOp>(use.getOwner()) ? 2 : 1;
           return isa<GatherOp, ScatterOp>(use.getOwner()) &&
                  use.getOperandNumber() >= first;
         });
}

static unsigned getCost(Operation *op) {
  if (isa<DivOp, RemOp, PowOp, ExpOp, LogOp, SqrtOp, TanhOp, SigmoidOp, ErfOp,
          SinOp, CosOp, AtanOp, GatherOp, RandomMaskOp, RandomUniformOp>(op))
    return kCostly;
  return op->hasTrait<Pointwise>() && !isa<CastOp>(op);
}

namespace {
/// What the users of a value want from it.
struct Demand {
  /// The one root that all users lead to, if there is only one.
  Operation *sink = nullptr;
  bool hasManySinks = false;
  /// Whether the ways to those roots part here.
  bool isShared = false;
  bool isRepeated = false;
  /// Whether it is repeated for each of very many rows.
  bool isColumnTerm = false;
  /// A pad that some user leads to, and whether they lead to several.
  Operation *pad = nullptr;
  bool hasManyPads = false;
};

/// What it takes to compute a value from stored ones.
struct Recipe {
  /// Each op, with a hash of the views below it: under different views, an op
  /// is computed at different positions, and counts again.
  SetVector<std::pair<Operation *, size_t>> steps;
  /// The bytes read from each stored value.
  llvm::SmallMapVector<Value, double, 4> inputs;

  double getBytes() const {
    return std::accumulate(
        inputs.begin(), inputs.end(), 0.0,
        [](double sum, auto &in) { return sum + in.second; });
  }
  /// Whether a vector of a value of `count` elements takes at most one load.
  bool isOneLoad(Extent count) const {
    auto arrays =
        llvm::filter_to_vector(llvm::make_first_range(inputs),
                               [](Value input) { return countOf(input) != 1; });
    return arrays.empty() ||
           (arrays.size() == 1 && isProvablyAtMost(count, countOf(arrays[0])));
  }
  unsigned getCost() const {
    unsigned cost = 0;
    for (auto [op, views] : steps)
      cost += ::getCost(op);
    return cost;
  }
};

class Chooser {
public:
  Storage run(Block &body, const Options &options);

private:
  void require(Value value);
  void findDemand(Operation *op);
  void storeNarrowPieces(ConcatOp op);
  Recipe getRecipe(Operation *op);
  bool isWorthStoring(Operation *op, const Recipe &recipe);

  Storage storage;
  DenseMap<Operation *, Demand> demands;
  DenseMap<Operation *, Recipe> recipes;
};
} // namespace

static Operation *getLastUser(Value value) {
  return *llvm::max_element(
      value.getUsers(),
      [](Operation *lhs, Operation *rhs) { return lhs->isBeforeInBlock(rhs); });
}

/// Whether `mask` comes from one array that is needed for longer than itself,
/// as an activation's mask comes from the input of a norm.
static bool isOutlived(Value mask, const Recipe &recipe) {
  auto isLarge = [&](Value value) { return countOf(value) == countOf(mask); };
  auto parts =
      llvm::filter_to_vector(llvm::make_first_range(recipe.inputs), isLarge);
  if (!typeOf(mask).isBool() || parts.size() != 1)
    return false;
  for (auto [step, views] : recipe.steps)
    if (!isa<BroadcastOp>(step))
      parts.push_back(step->getResult(0));
  Operation *end = getLastUser(mask);
  return llvm::any_of(parts, [&](Value part) {
    return isLarge(part) && typeOf(part).isFloat() &&
           end->isBeforeInBlock(getLastUser(part));
  });
}

/// Puts in memory what an op outside of kernels uses.
void Chooser::require(Value value) {
  Operation *op = value.getDefiningOp();
  for (; isa_and_present<ReshapeOp>(op); op = op->getOperand(0).getDefiningOp())
    storage.outside.insert(op);
  if (!op || !isFusible(op))
    return;
  (isa<ConstantOp>(op) ? storage.outside : storage.roots).insert(op);
  // Copies of one row are made at the speed of memory, whatever it is made of.
  if (auto copies = dyn_cast<BroadcastOp>(op);
      copies && rankOf(copies) == 2 && llvm::equal(copies.getAxes(), Axes{1}))
    require(copies.getInput());
}

void Chooser::findDemand(Operation *op) {
  Demand demand;
  Operation *someUser = nullptr;
  bool hasManyUsers = false;
  for (OpOperand &use : op->getUses()) {
    Operation *user = use.getOwner();
    Demand next = storage.roots.contains(user) || !isFusible(user)
                      ? Demand{user}
                      : demands.lookup(user);
    demand.hasManySinks |=
        next.hasManySinks || (demand.sink && demand.sink != next.sink);
    demand.sink = next.sink;
    hasManyUsers |= someUser && someUser != user;
    someUser = user;
    demand.isRepeated |= repeats(use) || (onlyWidens(user) && next.isRepeated);
    if (Operation *pad = isa<PadOp>(user) ? user : next.pad) {
      demand.hasManyPads |= demand.pad && demand.pad != pad;
      demand.pad = pad;
    }
    demand.isColumnTerm |=
        repeatsOverRows(user) || (isa<ReshapeOp>(user) && next.isColumnTerm);
    demand.isShared |= onlyWidens(user) && next.isShared;
  }
  demand.isShared |= hasManyUsers && demand.hasManySinks;
  demands[op] = demand;
}

/// Where a vector or a warp spans many pieces, as those of a positional
/// encoding, it would compute all of them for each of its elements.
void Chooser::storeNarrowPieces(ConcatOp op) {
  constexpr int64_t manyPieces = 5, shortRow = 256;
  auto costly = llvm::filter_to_vector(op.getInputs(), [&](Value piece) {
    return !storage.isStored(piece) &&
           recipes[piece.getDefiningOp()].getCost() >= kCostly;
  });
  if (std::ssize(costly) < manyPieces ||
      !isProvablyAtMost(product(shapeOf(op).drop_front(op.getAxis())),
                        shortRow))
    return;
  for (Value piece : costly)
    if (Value source = skipReshapes(piece); !storage.isStored(source))
      storage.roots.insert(source.getDefiningOp());
}

Recipe Chooser::getRecipe(Operation *op) {
  Recipe recipe;
  bool isView = !op->hasTrait<Pointwise>() && !isa<ReshapeOp, BroadcastOp>(op);
  double count = countOf(op->getResult(0)).estimate();
  for (OpOperand &use : op->getOpOperands()) {
    Value operand = use.get();
    double times = countReads(use);
    auto read = [&](Value input, double bytes) {
      double element = typeOf(input).withShape({}).getNumBytes().estimate();
      double &most = recipe.inputs[input];
      most = std::max(most, std::min(bytes * times, count * element));
    };
    if (storage.isStored(operand)) {
      read(operand, estimateBytes(operand));
      continue;
    }
    const Recipe &part = recipes[operand.getDefiningOp()];
    for (auto [step, views] : part.steps)
      recipe.steps.insert(
          {step, isView ? size_t(llvm::hash_combine(views, op)) : views});
    for (auto [input, bytes] : part.inputs)
      read(input, bytes);
  }
  if (!getSplat(op->getResult(0)))
    recipe.steps.insert({op, 0});
  return recipe;
}

bool Chooser::isWorthStoring(Operation *op, const Recipe &recipe) {
  Value result = op->getResult(0);
  if (demands.lookup(op).isColumnTerm && !isa<ReshapeOp>(op) &&
      !recipe.isOneLoad(countOf(result)))
    return true;
  if (isa<ReshapeOp, BroadcastOp, ConstantOp>(op))
    return false;
  bool isScalar = countOf(result) == 1;
  size_t scale = isScalar ? 2 : 1;
  if (recipe.steps.size() > kMostOps * scale || picksFew(op) ||
      narrowsIndices(op) ||
      recipe.inputs.size() > (isScalar ? kMostScalarInputs : kMostInputs))
    return true;
  if (onlyWidens(op) || (isScalar && recipe.inputs.empty()))
    return false;

  Demand demand = demands.lookup(op);
  if (demand.isRepeated && recipe.getCost() >= kCostly)
    return true;
  // Windows of windows, as in a pool's gradient, would multiply the branches.
  auto isPad = [](auto step) { return isa<PadOp>(step.first); };
  if (demand.hasManyPads && llvm::count_if(recipe.steps, isPad) > 1)
    return true;
  // A pool reads several elements of its input for each of its own.
  constexpr int64_t manyTaps = 4;
  auto isTap = [](auto step) {
    auto slice = dyn_cast<SliceOp>(step.first);
    return slice &&
           llvm::any_of(slice.getSteps(), [](int64_t n) { return n > 1; });
  };
  if (demand.isShared && llvm::count_if(recipe.steps, isTap) > manyTaps)
    return true;
  // A scatter reads an element at a time, so what takes many loads goes first.
  constexpr int64_t manyInputs = 6;
  if (isa_and_present<ScatterOp>(demand.sink) && op->hasTrait<Pointwise>() &&
      llvm::count_if(recipe.inputs,
                     [&](auto &input) {
                       return countOf(input.first) == countOf(result);
                     }) >= manyInputs &&
      llvm::none_of(op->getUsers(), [](Operation *user) {
        return user->hasTrait<Pointwise>();
      }))
    return true;
  // The margin leaves room for small operands, such as a row's statistics.
  constexpr double margin = 1.3;
  return demand.isShared &&
         (recipe.steps.size() > kMostSharedOps ||
          (recipe.getBytes() > margin * estimateBytes(result) &&
           !isOutlived(result, recipe)));
}

Storage Chooser::run(Block &body, const Options &options) {
  for (Operation &op : body) {
    if (!isFusible(&op)) {
      storage.outside.insert(&op);
      for (Value operand : op.getOperands())
        require(operand);
    } else if (isa<ScatterOp, ReduceOp, CumSumOp, ArgSortOp, MatMulOp,
                   plan::PartialReduceOp>(op)) {
      storage.roots.insert(&op);
      if (scattersInPlace(&op, options))
        require(skipReshapes(op.getOperand(0)));
    }
  }
  for (Operation &op : llvm::reverse(body))
    if (isFusible(&op))
      findDemand(&op);
  for (Operation &op : body) {
    if (auto concat = dyn_cast<ConcatOp>(op))
      storeNarrowPieces(concat);
    if (!isFusible(&op) || storage.roots.contains(&op))
      continue;
    Recipe recipe = getRecipe(&op);
    if (options.separate ? !isa<ReshapeOp, BroadcastOp, ConstantOp>(op)
                         : isWorthStoring(&op, recipe))
      storage.roots.insert(&op);
    else
      recipes[&op] = std::move(recipe);
  }
  return std::move(storage);
}

Storage fuse::chooseStorage(Block &body, const Options &options) {
  return Chooser().run(body, options);
}
