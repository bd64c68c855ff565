// Prints what llama.cpp's library makes of a GGUF file, as none of its programs gives every logit at full precision.
//   PROGRAM logits FILE   reads 32-bit token ids, and writes the logits at each of them as floats
//   PROGRAM tokens FILE   reads texts that each end with a zero byte, and writes a line of ids for each
//   PROGRAM vocab FILE    writes a line for each token: whether it ends a reply, and its bytes in hexadecimal
#include <llama.h>
#include <stdio.h>
#include <string.h>

enum { ROOM = 1 << 20 };
static char text[ROOM];
static llama_token tokens[ROOM];

static int write_logits(struct llama_model *model) {
    int count = fread(tokens, sizeof(llama_token), ROOM, stdin);
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = count;
    params.n_threads = params.n_threads_batch = 1;
    // A 16-bit cache would hide small mistakes behind its own rounding.
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) return 1;

    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = tokens[i];
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = true;
    }
    if (llama_decode(context, batch)) return 1;
    int vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < count; i++) fwrite(llama_get_logits_ith(context, i), sizeof(float), vocab_size, stdout);
    return 0;
}

static int write_tokens(const struct llama_vocab *vocab) {
    char *end = text + fread(text, 1, ROOM, stdin);
    for (char *each = text; each < end; each += strlen(each) + 1) {
        int count = llama_tokenize(vocab, each, strlen(each), tokens, ROOM, true, true);
        for (int i = 0; i < count; i++) printf("%d ", tokens[i]);
        puts("");
    }
    return 0;
}

static int write_vocab(const struct llama_vocab *vocab) {
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
        int length = llama_token_to_piece(vocab, token, text, ROOM, 0, false);
        printf("%d", llama_vocab_is_eog(vocab, token));
        for (int i = 0; i < length; i++) printf("%02x", (unsigned char)text[i]);
        puts("");
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    ggml_backend_load_all();
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    params.vocab_only = strcmp(argv[1], "logits") != 0;
    struct llama_model *model = llama_model_load_from_file(argv[2], params);
    if (!model) return 1;
    if (!params.vocab_only) return write_logits(model);
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    return strcmp(argv[1], "tokens") == 0 ? write_tokens(vocab) : write_vocab(vocab);
}
