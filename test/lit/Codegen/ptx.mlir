// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_90 folder=%t"
// RUN: cat %t/loop_group_*.ptx | FileCheck %s --check-prefix=UPDATE
// RUN: cat %t/row_*.ptx | FileCheck %s --check-prefix=ROW
// RUN: cat %t/* | FileCheck %s --check-prefix=ALL

// Accesses are wide and known to be global, even through a group's table.
// UPDATE:     .maxntid
// UPDATE-DAG: ld.global.cs.v4
// UPDATE-DAG: st.global.v4
// UPDATE-DAG: cvt.rn.bf16x2.f32
// UPDATE-DAG: fma.rn.f32

// A kernel that may start early touches no memory before it has waited.
// ROW-NOT: {{(ld|st).global}}
// ROW:     griddepcontrol.wait
// ROW-DAG: ex2.approx
// ROW-DAG: shfl.sync.bfly

// Only a quotient that cannot be exact is approximate.
// RUN: cat %t/loop_*.ptx | grep -E '(div|sqrt)\..*f32' | awk '{print $1}' | sort -u | FileCheck %s --check-prefix=QUOTIENT
// QUOTIENT:      div.approx.f32
// QUOTIENT-NEXT: div.rn.f32
// QUOTIENT-NEXT: sqrt.approx.f32
// QUOTIENT-NOT:  sqrt

// Nothing is called, and nothing that a user wrote gets into the code.
// ALL-NOT: .extern
// ALL-NOT: user

// RUN: %if ptxas %{ find %t -name '*.ptx' | xargs -n1 ptxas -arch=sm_90 -o %t/cubin %}
// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_75 folder=%t"
// RUN: %if ptxas %{ find %t -name '*.ptx' | xargs -n1 ptxas -arch=sm_75 -o %t/cubin %}

// RUN: not headwater-opt %s --fuse --plan-memory --compile-kernels="target=sm_60 folder=%t" 2>&1 | FileCheck %s --check-prefix=OLD
// OLD: needs a GPU of sm_75 or later, not sm_60

// RUN: not headwater-opt %s --fuse --compile-kernels="folder=%t" 2>&1 | FileCheck %s --check-prefix=UNPLANNED
// UNPLANNED: run --plan-memory first

!w = !graph.array<f32[65536]>
!half = !graph.array<bf16[65536]>
func.func @main(%u: !w {graph.name = "user's u", graph.role = "parameter"},
                %v: !w {graph.name = "v", graph.role = "parameter"})
    -> (!w {graph.updates = "user's u"}, !half {graph.updates = "copy"}) {
  %0 = graph.mul %u, %u : !w loc("user's node")
  %1 = graph.add %0, %u : !w
  %2 = graph.cast %v : !w -> !half
  return %1, %2 : !w, !half
}

!x = !graph.array<f32[n, 1024]>
func.func @rows(%x: !x) -> !graph.array<f32[n]> {
  %0 = graph.exp %x : !x
  %1 = graph.reduce sum %0 [1] : !x -> <f32[n]>
  return %1 : !graph.array<f32[n]>
}

!y = !graph.array<f32[n]>
func.func @math(%x: !y) -> !y {
  %0 = graph.sin %x : !y
  %1 = graph.pow %0, %x : !y
  %2 = graph.rem %1, %x : !y
  %3 = graph.erf %2 : !y
  %4 = graph.atan %3 : !y
  %5 = graph.log %4 : !y
  %6 = graph.tanh %5 : !y
  return %6 : !y
}

func.func @quotient(%x: !y, %epsilon: !y) -> !y {
  %0 = graph.sqrt %x : !y
  %1 = graph.add %0, %epsilon : !y
  %2 = graph.div %x, %1 : !y
  return %2 : !y
}
