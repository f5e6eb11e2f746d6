#include "base/age.h"

#include "base/memory.h"
#include "base/text.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define KEY_SIZE 32
#define FILE_KEY_SIZE 16
#define TAG_SIZE crypto_aead_chacha20poly1305_IETF_ABYTES
#define CHUNK_SIZE (64 * KIB)
#define RECIPIENT_LENGTH 62

static uint32_t checksum_step(uint32_t sum, uint32_t value)
{
    static const uint32_t generator[] = {0x3b6a57b2, 0x26508e6d, 0x1ea119fa, 0x3d4233dd, 0x2a1462b3};
    uint32_t next = (sum & 0x1ffffff) << 5 ^ value;
    for (int i = 0; i < 5; i++)
        next ^= sum >> (25 + i) & 1 ? generator[i] : 0;
    return next;
}

/* Decodes a key from Bech32: "age1", then the key in 52 characters of five bits each, then six of checksum. */
static bool decode_recipient(const char *text, uint8_t key[KEY_SIZE])
{
    static const char letters[] = "qpzry9x8gf2tvdw0s3jn54khce6mua7l";
    static const uint8_t prefix[] = {'a' >> 5, 'g' >> 5, 'e' >> 5, 0, 'a' & 31, 'g' & 31, 'e' & 31};
    if (!text_starts_with(text, "age1") || strspn(text + 4, letters) != RECIPIENT_LENGTH - 4)
        return false;
    uint32_t sum = 1, bits = 0;
    for (size_t i = 0; i < sizeof prefix; i++)
        sum = checksum_step(sum, prefix[i]);
    for (int i = 4, bit_count = 0, size = 0; i < RECIPIENT_LENGTH; i++) {
        uint32_t value = (uint32_t)(strchr(letters, text[i]) - letters);
        sum = checksum_step(sum, value);
        bits = bits << 5 | value;
        bit_count += 5;
        if (bit_count >= 8 && size < KEY_SIZE) {
            bit_count -= 8;
            key[size++] = (uint8_t)(bits >> bit_count);
        }
    }
    return sum == 1;
}

bool age_check_recipient(const char *recipient, struct error *err)
{
    uint8_t key[KEY_SIZE], shared[KEY_SIZE];
    return (strlen(recipient) == RECIPIENT_LENGTH && decode_recipient(recipient, key) &&
            crypto_scalarmult(shared, (const uint8_t[KEY_SIZE]){1}, key) == 0) ||
           fail(err, ERROR_USER, "\"%.70s\" is not an age1... key; SSH keys and plugins are not supported", recipient);
}

static void hmac(const uint8_t *key, size_t key_size, const void *data, size_t size, uint8_t out[KEY_SIZE])
{
    crypto_auth_hmacsha256_state state;
    crypto_auth_hmacsha256_init(&state, key, key_size);
    crypto_auth_hmacsha256_update(&state, data, size);
    crypto_auth_hmacsha256_final(&state, out);
}

/* Computes HKDF-SHA-256 with one block of output. */
static void hkdf(const uint8_t *secret, size_t secret_size, const uint8_t *salt, size_t salt_size, const char *label,
                 uint8_t out[KEY_SIZE])
{
    uint8_t extracted[KEY_SIZE];
    char info[64];
    text_format(info, sizeof info, "%s\1", label);
    hmac(salt, salt_size, secret, secret_size, extracted);
    hmac(extracted, KEY_SIZE, info, strlen(info), out);
}

static bool append_line(struct buffer *header, const char *start, const uint8_t bytes[KEY_SIZE], struct error *err)
{
    char encoded[64], line[96];
    text_format(line, sizeof line, "%s%s\n", start,
                sodium_bin2base64(encoded, sizeof encoded, bytes, KEY_SIZE, sodium_base64_VARIANT_ORIGINAL_NO_PADDING));
    return buffer_append(header, line, strlen(line), err);
}

/* Appends one recipient's stanza to the header: an ephemeral public key, and the file key encrypted to the
 * recipient. */
static bool append_stanza(struct buffer *header, const char *recipient, const uint8_t file_key[FILE_KEY_SIZE],
                          struct error *err)
{
    uint8_t secret[KEY_SIZE], keys[2 * KEY_SIZE], shared[KEY_SIZE], wrapping[KEY_SIZE],
        wrapped[FILE_KEY_SIZE + TAG_SIZE];
    randombytes_buf(secret, sizeof secret);
    if (!decode_recipient(recipient, keys + KEY_SIZE) || crypto_scalarmult_base(keys, secret) != 0 ||
        crypto_scalarmult(shared, secret, keys + KEY_SIZE) != 0)
        return fail(err, ERROR_USER, "%.62s is not an age key", recipient);
    hkdf(shared, KEY_SIZE, keys, sizeof keys, "age-encryption.org/v1/X25519", wrapping);
    crypto_aead_chacha20poly1305_ietf_encrypt(wrapped, NULL, file_key, FILE_KEY_SIZE, NULL, 0, NULL,
                                              (const uint8_t[12]){0}, wrapping);
    return append_line(header, "-> X25519 ", keys, err) && append_line(header, "", wrapped, err);
}

struct encryption {
    struct stream stream, *plain;
    struct buffer header, pending; /* the header, until it is read; plaintext that awaits a full chunk */
    size_t left;                   /* bytes of plaintext not yet encrypted */
    uint64_t chunks;               /* chunks encrypted so far, which is the nonce's counter */
    uint8_t key[KEY_SIZE];
};

static bool make_header(struct encryption *encryption, const char *recipients, struct error *err)
{
    static const char version[] = "age-encryption.org/v1\n";
    struct buffer *header = &encryption->header;
    uint8_t file_key[FILE_KEY_SIZE], nonce[16], key[KEY_SIZE], mac[KEY_SIZE];
    randombytes_buf(file_key, sizeof file_key);
    randombytes_buf(nonce, sizeof nonce);
    bool ok = buffer_append(header, version, strlen(version), err);
    for (const char *next = recipients; ok && *(next += strspn(next, " ")); next += strcspn(next, " "))
        ok = append_stanza(header, next, file_key, err);
    if (!ok || !buffer_append(header, "---", 3, err))
        return false;
    hkdf(file_key, FILE_KEY_SIZE, nonce, 0, "header", key);
    hmac(key, KEY_SIZE, header->data, header->size, mac);
    hkdf(file_key, FILE_KEY_SIZE, nonce, sizeof nonce, "payload", encryption->key);
    return append_line(header, " ", mac, err) && buffer_append(header, nonce, sizeof nonce, err);
}

static bool more_encrypted(struct stream *stream, struct buffer *out, struct error *err)
{
    struct encryption *encryption = (struct encryption *)stream;
    struct buffer *pending = &encryption->pending;
    bool ok = buffer_append(out, encryption->header.data, encryption->header.size, err);
    encryption->header.size = 0;
    while (ok && pending->size < MIN(encryption->left, CHUNK_SIZE))
        ok = encryption->plain->more(encryption->plain, pending, err);
    size_t done = 0;
    while (ok && encryption->left > 0 && pending->size - done >= MIN(encryption->left, CHUNK_SIZE)) {
        size_t size = MIN(encryption->left, CHUNK_SIZE);
        encryption->left -= size;
        uint8_t nonce[12] = {[11] = encryption->left == 0}, *sealed = buffer_extend(out, size + TAG_SIZE, err);
        for (int i = 0; i < 8; i++)
            nonce[10 - i] = (uint8_t)(encryption->chunks >> 8 * i);
        encryption->chunks++;
        ok = sealed && crypto_aead_chacha20poly1305_ietf_encrypt(sealed, NULL, pending->data + done, size, NULL, 0,
                                                                 NULL, nonce, encryption->key) == 0;
        done += size;
    }
    pending->size -= done;
    if (pending->size > 0)
        memmove(pending->data, pending->data + done, pending->size);
    return ok;
}

static void destroy(struct stream *stream)
{
    struct encryption *encryption = (struct encryption *)stream;
    stream_destroy(encryption->plain);
    buffer_free(&encryption->header);
    buffer_free(&encryption->pending);
    free(encryption);
}

struct stream *age_encrypt(struct stream *plain, const char *recipients, struct error *err)
{
    struct encryption *encryption = plain ? memory_new(1, sizeof *encryption, err) : NULL;
    if (!encryption) {
        stream_destroy(plain);
        return NULL;
    }
    *encryption = (struct encryption){{0, more_encrypted, destroy}, plain, .left = plain->size};
    if (!make_header(encryption, recipients, err)) {
        destroy(&encryption->stream);
        return NULL;
    }
    encryption->stream.size = encryption->header.size + plain->size + CEIL_DIV(plain->size, CHUNK_SIZE) * TAG_SIZE;
    return &encryption->stream;
}
