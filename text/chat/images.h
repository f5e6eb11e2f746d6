/* Pairs a conversation's images with the placeholders that its template writes.
 *
 * All placeholders are the same token, so only their order says which image each stands for. As in transformers, that
 * is the order of the images in the messages that the template gets. These functions make sure that it writes exactly
 * one placeholder for each. */
#pragma once

#include "text/chat/format.h"

/* Appends the index of each image in the adapted messages to `order`, as an int. Fails if the template cannot show an
 * image in the message that has it. */
bool images_list(const struct chat_template *template, const json_t *messages, struct buffer *order, struct error *err);

/* Checks that a prompt with images has as many placeholders. */
bool images_check_placeholders(const struct chat_format *format, const struct chat_prompt *prompt, struct error *err);
