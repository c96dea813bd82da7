// Merges each kernel with those that write what it reads, or read the same.

#include "Fuse.h"

#include <deque>
#include <queue>

using namespace mlir;
using namespace headwater;
using namespace headwater::fuse;
using namespace headwater::graph;

/// Kernels with more library calls between them stay apart: one of them would
/// hold its results, or its inputs, for all that time.
static constexpr unsigned kMostCallsBetween = 8;
/// A search for a cycle gives up after this many edges.
static constexpr unsigned kMostEdges = 512;
/// Merging kernels of fewer elements saves only a launch.
static constexpr double kSmall = 1 << 16;
/// How many earlier readers of a value are tried as partners.
static constexpr size_t kMostSiblings = 4;

namespace {
struct Node {
  Step step;
  /// The place of its last op.
  unsigned position;
  /// The numbers of library calls before its first and its last op.
  unsigned firstCall, lastCall;
  /// Whether the host waits for it.
  bool feedsHost;
  /// May hold nodes that have since been merged, and itself.
  SmallVector<Node *> successors;
  Node *mergedInto = nullptr;
  /// The number of the last library call that it has to wait for.
  unsigned awaitedCall = 0;

  Node *getLeader() {
    Node *node = this;
    while (node->mergedInto)
      node = node->mergedInto;
    return node;
  }
};

class Grouper {
public:
  Grouper(const Storage &storage, const Options &options)
      : storage(storage), options(options) {}
  std::vector<Step> run(Block &body);

private:
  void addOutside(Operation *op, Node &node);
  void addKernel(Operation *root, Node &node);
  void dependOn(Value value, Node &node);
  void dependOnCounts(Operation *op, Node &node);
  SetVector<Node *> findPartners(Node &node);
  StringRef findObstacle(Node &lhs, Node &rhs);
  std::vector<Step> sort();

  const Storage &storage;
  const Options &options;
  std::deque<Node> nodes;
  DenseMap<Operation *, Node *> nodeOf;
  DenseMap<Extent, Node *> definerOfCount;
  DenseMap<Value, SmallVector<std::pair<Node *, Read>>> loaders;
  Node *lastHostOp = nullptr;
};
} // namespace

static bool isHostOp(Operation *op) {
  return isa<RequireOp, AssumeOp, ReadExtentOp>(op);
}

/// The ops that the host decides, and all that they need.
static DenseSet<Operation *> findHostWork(Block &body) {
  DenseSet<Operation *> work;
  for (Operation &op : llvm::reverse(body))
    if (isHostOp(&op) || llvm::any_of(op.getUsers(), [&](Operation *user) {
          return work.contains(user);
        }))
      work.insert(&op);
  return work;
}

void Grouper::dependOn(Value value, Node &node) {
  Node *producer = nodeOf.lookup(value.getDefiningOp());
  if (!producer)
    return;
  producer = producer->getLeader();
  producer->successors.push_back(&node);
  node.awaitedCall = std::max(node.awaitedCall, producer->awaitedCall);
}

void Grouper::dependOnCounts(Operation *op, Node &node) {
  if (definerOfCount.empty())
    return;
  walkExtents(op, [&](Extent extent) {
    extent.walkSymbols([&](Extent symbol) {
      Node *definer = definerOfCount.lookup(symbol);
      if (definer &&
          (definer->successors.empty() || definer->successors.back() != &node))
        definer->successors.push_back(&node);
    });
  });
}

void Grouper::addOutside(Operation *op, Node &node) {
  node.step.op = op;
  for (Value operand : op->getOperands())
    dependOn(operand, node);
  dependOnCounts(op, node);
  if (!isHostOp(op))
    return;
  if (lastHostOp)
    lastHostOp->successors.push_back(&node);
  lastHostOp = &node;
  if (auto read = dyn_cast<ReadExtentOp>(op))
    definerOfCount[read.getCount()] = &node;
}

/// Whether merging the two would save one of them a load.
static bool sharesLoad(const Read &lhs, const Read &rhs) {
  if (lhs.isElementwise() && rhs.isElementwise())
    return true;
  // Or one picks from the rows that the other reads whole.
  auto picks = [](const Read &few, const Read &all) {
    return few.rows == few.visited && all.isElementwise();
  };
  return picks(lhs, rhs) || picks(rhs, lhs);
}

SetVector<Node *> Grouper::findPartners(Node &node) {
  const Kernel &kernel = *node.step.kernel;
  SmallVector<Node *> partners;
  for (const Read &read : kernel.reads)
    if (Node *producer = nodeOf.lookup(read.value.getDefiningOp()))
      partners.push_back(producer->getLeader());
  for (const Read &load : kernel.loads) {
    if (load.rows != load.visited)
      continue;
    auto &earlier = loaders[load.value];
    for (auto &[sibling, other] : ArrayRef(earlier).take_back(kMostSiblings))
      if (sharesLoad(load, other))
        partners.push_back(sibling->getLeader());
    earlier.emplace_back(&node, load);
  }
  llvm::erase_if(partners, [](Node *other) { return !other->step.kernel; });
  // The nearest goes first, since it may be what links the others to this one.
  llvm::stable_sort(partners, [](Node *lhs, Node *rhs) {
    return lhs->position > rhs->position;
  });
  return {partners.begin(), partners.end()};
}

/// Whether a third node may lie on a path between the two.
static bool mayLieBetween(Node &from, Node &to) {
  SetVector<Node *> reached;
  reached.insert(&from);
  unsigned edges = 0;
  for (size_t next = 0; next < reached.size(); ++next) {
    for (Node *successor : reached[next]->successors) {
      successor = successor->getLeader();
      if (++edges > kMostEdges || (successor == &to && next > 0))
        return true;
      if (successor != &to)
        reached.insert(successor);
    }
  }
  return false;
}

StringRef Grouper::findObstacle(Node &lhs, Node &rhs) {
  const Kernel &first = *lhs.step.kernel, &second = *rhs.step.kernel;
  if (lhs.feedsHost != rhs.feedsHost)
    return "the host waits for only one of them";
  // State may be overwritten only after the last call that reads it.
  unsigned calls = std::max(lhs.lastCall, rhs.lastCall) -
                   std::min(lhs.firstCall, rhs.firstCall);
  if (calls >
      (first.updatesState || second.updatesState ? 0 : kMostCallsBetween))
    return "they are too far apart";
  if (StringRef obstacle = first.findObstacle(second, options);
      !obstacle.empty())
    return obstacle;
  // Such as a loss's divisor, which the kernel of the loss's gradient needs.
  auto isSmall = [](const Kernel &kernel) {
    return (kernel.space.rows * kernel.space.length).estimate() < kSmall;
  };
  if (lhs.awaitedCall != rhs.awaitedCall && isSmall(first) && isSmall(second))
    return "one is ready earlier, and waiting would gain little";
  if (mayLieBetween(lhs, rhs) || mayLieBetween(rhs, lhs))
    return "other work has to run between them";
  return {};
}

void Grouper::addKernel(Operation *root, Node &node) {
  Kernel &kernel = node.step.kernel.emplace(root, storage, options);
  for (Value input : kernel.getInputs())
    dependOn(input, node);
  for (Operation *op : kernel.ops)
    dependOnCounts(op, node);

  // A partner that was refused may fit once another has given the kernel rows.
  SmallVector<Node *> partners = findPartners(node).takeVector();
  auto tryMerge = [&](Node *partner) {
    if (!findObstacle(*partner, node).empty())
      return false;
    kernel.absorb(std::move(*partner->step.kernel));
    partner->step.kernel.reset();
    partner->mergedInto = &node;
    node.firstCall = std::min(node.firstCall, partner->firstCall);
    node.awaitedCall = std::max(node.awaitedCall, partner->awaitedCall);
    for (Node *successor : partner->successors)
      if (successor->getLeader() != &node)
        node.successors.push_back(successor);
    return true;
  };
  if (options.separate)
    return;
  for (size_t before = 0; before != partners.size();) {
    before = partners.size();
    llvm::erase_if(partners, tryMerge);
  }
  if (!options.remarks)
    return;
  for (Node *partner : partners) {
    Operation *other = partner->step.kernel->roots.front();
    emitRemark(root->getLoc())
        << root->getName() << " is not fused with " << other->getName() << ": "
        << findObstacle(*partner, node);
  }
}

/// Keeps the program's order as far as merging allows, but does first what the
/// host waits for.
std::vector<Step> Grouper::sort() {
  DenseMap<Node *, unsigned> waiting;
  for (Node &node : nodes) {
    if (node.mergedInto)
      continue;
    for (Node *&successor : node.successors)
      successor = successor->getLeader();
    llvm::erase(node.successors, &node);
    for (Node *successor : node.successors)
      ++waiting[successor];
  }
  auto isLater = [](Node *lhs, Node *rhs) {
    return std::pair(!lhs->feedsHost, lhs->position) >
           std::pair(!rhs->feedsHost, rhs->position);
  };
  std::priority_queue<Node *, std::vector<Node *>, decltype(isLater)> ready(
      isLater);
  for (Node &node : nodes)
    if (!node.mergedInto && !waiting.lookup(&node))
      ready.push(&node);

  std::vector<Step> steps;
  while (!ready.empty()) {
    Node *node = ready.top();
    ready.pop();
    steps.push_back(std::move(node->step));
    for (Node *successor : node->successors)
      if (--waiting[successor] == 0)
        ready.push(successor);
  }
  return steps;
}

std::vector<Step> Grouper::run(Block &body) {
  DenseSet<Operation *> hostWork = findHostWork(body);
  unsigned calls = 0;
  for (Operation &op : body.without_terminator()) {
    bool isRoot = storage.roots.contains(&op);
    if (!isRoot && !storage.outside.contains(&op))
      continue;
    bool isCall = !isRoot && !isHostOp(&op) &&
                  !isa<ReshapeOp, ConstantOp, plan::ViewOp, plan::JoinOp>(op);
    calls += isCall;
    unsigned position = nodes.size();
    Node &node = nodes.emplace_back(
        Node{{}, position, calls, calls, hostWork.contains(&op)});
    node.awaitedCall = isCall ? calls : 0;
    if (isRoot)
      addKernel(&op, node);
    else
      addOutside(&op, node);
    nodeOf[&op] = &node;
  }
  return sort();
}

std::vector<Step> fuse::formSteps(Block &body, const Storage &storage,
                                  const Options &options) {
  return Grouper(storage, options).run(body);
}
