// Which rows of each value can reach a result.

#ifndef HEADWATER_PASSES_UPSTREAM_LIVENESS_H
#define HEADWATER_PASSES_UPSTREAM_LIVENESS_H

#include "RowSets.h"

namespace headwater::upstream {

/// Some positions along `axes`, or, without `rows`, all of a value.
struct LiveRows {
  SubAxes axes = {};
  RowSet *rows = nullptr;

  explicit operator bool() const { return rows != nullptr; }
};

/// A backward analysis over the axis rules, in which what is needed of a value
/// is a mask over its rows. Masks come only from values that are early: those
/// that depend on no parameter, product or random draw.
class Liveness {
public:
  /// Moves the early values that it needs to the start of `body`, and adds the
  /// ops for its masks there. Without `crossesAttention`, an attention and a
  /// gather need all of their operands.
  Liveness(mlir::Block &body, bool crossesAttention, bool bucket);

  /// The rows that `op` could be run on alone, by its axis rule.
  LiveRows getRows(mlir::Operation *op) const { return rowsByOp.lookup(op); }

  /// The rows of an attention that a library can run packed.
  struct Sequences {
    RowSet *queries = nullptr, *keys = nullptr;
  };
  Sequences getSequences(mlir::Operation *op) const {
    return sequencesByOp.lookup(op);
  }

  RowSets &getSets() { return sets; }

private:
  struct Demand {
    mlir::OpOperand *use;
    LiveRows live;
  };
  /// A mask that a multiplication or a `where` applies to an operand.
  struct Gate {
    mlir::Value mask;
    graph::Axes axes;
  };

  mlir::Operation *hoistEarlyValues(mlir::Block &body);
  bool isEarly(mlir::Value value) const;
  bool isPacked(mlir::Operation *op) const;
  bool hasEarlyLabels(graph::CrossEntropyOp op) const;
  bool hasEarlyIndices(graph::GatherOp op) const;
  std::optional<Gate> getGate(mlir::Operation *op, unsigned operand) const;
  mlir::FailureOr<mlir::Value> getEarlyTerms(mlir::Value bias, unsigned depth);
  Visibility getVisibility(graph::AttentionOp op);

  void visit(mlir::Operation *op);
  void visitAttention(graph::AttentionOp op, LiveRows live,
                      llvm::MutableArrayRef<LiveRows> needs);
  void narrowByGates(mlir::Operation *op, const LiveRows &live,
                     llvm::MutableArrayRef<LiveRows> needs);
  void narrowByIndices(graph::GatherOp op, LiveRows &need);
  std::optional<llvm::StringRef> cross(mlir::Operation *op,
                                       const LiveRows &live,
                                       llvm::MutableArrayRef<LiveRows> needs);
  LiveRows uniteDemands(mlir::Value value);
  RowSet *lift(const Demand &demand, llvm::ArrayRef<SubAxis> axes);

  bool crossesAttention, isForDevice;
  Dependencies dependencies;
  /// The early ops, and whether each depends on an input.
  llvm::DenseMap<mlir::Operation *, bool> early;
  llvm::DenseMap<mlir::Value, mlir::Value> earlyTerms;
  /// Ops with an extent that is not early, which no mask can describe.
  llvm::DenseSet<mlir::Operation *> unknown;
  /// The number of the last attention that each op depends on.
  llvm::DenseMap<mlir::Operation *, unsigned> layers;
  RowSets sets;

  llvm::DenseMap<mlir::Value, llvm::SmallVector<Demand, 1>> demands;
  llvm::DenseMap<mlir::Operation *, LiveRows> rowsByOp;
  llvm::DenseMap<mlir::Operation *, Sequences> sequencesByOp;
};

} // namespace headwater::upstream

#endif // HEADWATER_PASSES_UPSTREAM_LIVENESS_H
