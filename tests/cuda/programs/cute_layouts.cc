/* Prints, as JSON, where CuTe says each lane's values of a fragment lie. Its headers come with NVIDIA's CUTLASS. */
#include <cstdio>
#include <cute/tensor.hpp>

/* Prints a list for each lane, with the layout's offset of each of the lane's values. */
template <class Layout> static void print_layout(const char *before, const char *name, Layout layout)
{
    printf("%s\"%s\": [", before, name);
    for (int lane = 0; lane < cute::size<0>(layout); lane++) {
        printf(lane > 0 ? ", [" : "[");
        for (int value = 0; value < cute::size<1>(layout); value++)
            printf("%s%d", value > 0 ? ", " : "", (int)layout(lane, value));
        printf("]");
    }
    printf("]");
}

int main()
{
    using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    using Plain = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
    using Transposed = cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>;
    print_layout("{", "a", Mma::ALayout{});
    print_layout(", ", "b", Mma::BLayout{});
    print_layout(", ", "c", Mma::CLayout{});
    print_layout(", ", "plain_source", Plain::SrcLayout{});
    print_layout(", ", "plain", Plain::DstLayout{});
    print_layout(", ", "transposed_source", Transposed::SrcLayout{});
    print_layout(", ", "transposed", Transposed::DstLayout{});
    printf("}\n");
}
