/* Runs the encoder with no Python, and prints the first token's vector. In this folder:
 *
 *   python export.py encoder && kbuild build encoder.mindir
 *   cc encode.c -I kernel_meta -ldl -pthread -o encode && ./encode kernel_meta 3 14 15
 */
#include "encoder.h"

enum { WIDTH = 32, MOST_TOKENS = 64 }; /* the header's first lines give the output's shape */

int main(int count, char **words) {
    static int64_t tokens[MOST_TOKENS], mask[MOST_TOKENS];
    static float vectors[MOST_TOKENS][WIDTH];
    int length = count - 2;
    if (length < 1 || length > MOST_TOKENS) return fputs("usage: encode FOLDER TOKEN...\n", stderr), 2;
    for (int n = 0; n < length; n++) tokens[n] = atoi(words[2 + n]), mask[n] = 1;

    encoder_t *model = encoder_load(words[1], 0);
    int has_failed = !model || encoder_run(model, 1, length, tokens, mask, vectors[0]);
    if (has_failed) fprintf(stderr, "%s\n", encoder_last_error());
    for (int n = 0; n < WIDTH && !has_failed; n++) printf("%g\n", vectors[0][n]);
    encoder_free(model);
    return has_failed;
}
