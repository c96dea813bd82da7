// The host forgives an access that is not aligned, and a GPU does not. So its
// emulation checks them.

#include "Stages.h"

#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Transforms/Utils/BasicBlockUtils.h"

using namespace llvm;

void headwater::codegen::checkAlignments(Function &function) {
  SmallVector<Instruction *> accesses;
  for (Instruction &instruction : instructions(function))
    if (isa<LoadInst, StoreInst>(instruction) &&
        getLoadStoreType(&instruction)->isVectorTy())
      accesses.push_back(&instruction);
  for (Instruction *access : accesses) {
    IRBuilder<> b(access);
    Value *address =
        b.CreatePtrToInt(getLoadStorePointerOperand(access), b.getInt64Ty());
    Value *isOff = b.CreateIsNotNull(
        b.CreateAnd(address, getLoadStoreAlignment(access).value() - 1));
    b.SetInsertPoint(
        SplitBlockAndInsertIfThen(isOff, access, /*Unreachable=*/true));
    b.CreateIntrinsic(Intrinsic::trap, {});
  }
}
