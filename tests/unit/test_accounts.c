/* What one key can take of the HTTP server: memory, I/O threads and connections. */
#include "tests/unit/http_fixture.h"

#include <errno.h>
#include <sys/socket.h>

#define NEVER 1000 /* seconds */

static int post_as_other(const char *path)
{
    return begin_request_as(OTHER_KEY_HEADER, path, 0);
}

static bool is_closed(int client)
{
    ssize_t size = recv(server.clients[client], &(char){0}, 1, MSG_DONTWAIT | MSG_PEEK);
    return size == 0 || (size < 0 && errno != EAGAIN);
}

TEST(stalled_bodies_hold_up_no_body_of_another_key)
{
    exhaust_memory();
    send_text(send_headers(connect_client(), "/large", CHUNKED "Content-Length: 1\r\n"), "1\r\nx\r\n");
    await_state(HTTP_WAITING_FOR_QUOTA, 1);
    int other = begin_request_as(OTHER_KEY_HEADER, "/large", 5 * MIB);
    send_filler(other, 5 * MIB);
    assert_response(other, 200, "\"call\":1,\"thread\":\"io-compute\"");
}

/* Each hang-up arrives together with data, and most of them while the connection is suspended. */
TEST(clients_that_hang_up_in_the_middle_of_a_body_give_its_room_back)
{
    exhaust_memory();
    for (int i = 0; i < 60; i++)
        send_filler(begin_request("/large", 5000000), 20000);
    await_state(HTTP_WAITING_FOR_QUOTA, 60);
    for (int client = server.client_count - 1; client >= 0; client--)
        hang_up(client);
    assert_eventually(count_all_requests() == 0);
    exhaust_memory();
}

TEST(a_trickling_body_is_closed_once_another_waits_for_its_room_and_a_steady_one_is_not)
{
    int steady = begin_request("/large", 64 * MIB), trickling = begin_request("/large", 64 * MIB);
    send_text(steady, "x");
    send_text(trickling, "x");
    await_state(HTTP_READING_BODY, 2);
    clock_sleep(1.2);
    assert_false(is_closed(trickling));

    send_filler(steady, 128 * KIB);
    int waiting = begin_request("/large", MIB);
    send_text(waiting, "x");
    for (int i = 0; i < 400 && !is_closed(trickling); i++, clock_sleep(0.02)) {
        send_filler(steady, 128 * KIB);
        (void)send(server.clients[trickling], "x", 1, MSG_NOSIGNAL);
    }
    assert_true(is_closed(trickling));
    send_filler(waiting, MIB - 1);
    assert_response(waiting, 200, "\"size\":1048576,");
    assert_false(is_closed(steady));
}

TEST(headers_and_bodies_that_never_end_are_closed_but_a_long_poll_is_not)
{
    int poll = post("/poll/1000", "");
    send_text(connect_client(), "POST /json HTTP/1.1\r\nX-Slow: ");
    connect_client();
    begin_request("/raw", 10);
    send_text(begin_request("/upload", MIB), "x");
    begin_request_as("", "/raw", MIB);
    for (int client = poll + 1; client < server.client_count; client++)
        assert_eventually(is_closed(client));
    assert_eventually(count_all_requests() == 1);
    assert_int_equal(count_uploaded_files(), 0);
    finish_future();
    assert_response(poll, 200, "polled");
}

TEST(connections_without_a_key_make_way_for_new_ones)
{
    int poll = post("/poll/1000", "");
    await_state(HTTP_WAITING_FOR_FUTURE, 1);
    for (int i = 0; i < 200; i++)
        send_text(connect_client(), "POST /json HTTP/1.1\r\n");
    assert_response(post_as_other("/json"), 200, "\"call\":1,");
    finish_future();
    assert_response(poll, 200, "polled");
}

/* Of 64 connections, 56 are usable. A key's share of those is 42, of which long polls may take 37. */
TEST(a_key_has_a_share_of_the_connections_and_its_polls_a_share_of_that)
{
    for (int i = 1; i <= 37; i++) {
        post("/poll/1000", "");
        await_state(HTTP_WAITING_FOR_FUTURE, i);
    }
    assert_response(post("/poll/1000", ""), 429, "too many requests in progress");
    for (int i = 0; i < 30; i++) /* each takes the place of an idle one */
        assert_response(post("/json", ""), 200, "\"size\":0,");
    for (int i = 1; i <= 5; i++) {
        begin_request("/raw", 10);
        await_state(HTTP_EXPECTING_BODY, i);
    }
    assert_response(post("/json", ""), 429, "too many requests in progress");
    assert_response(post_as_other("/json"), 200, "\"size\":0,");
}

TEST(a_key_has_eight_transfers_at_a_time)
{
    for (int i = 0; i < 9; i++) {
        send_text(begin_request("/upload", 2), "x");
        await_state(HTTP_READING_BODY, MIN(i + 1, 8));
    }
    int download = post("/download/10/10", "");
    await_state(HTTP_WAITING_FOR_QUOTA, 2);
    assert_int_equal(count_uploaded_files(), 8);
    assert_response(post_as_other("/download/3/3"), 200, "abc");
    hang_up(0);
    hang_up(1);
    assert_response(download, 200, "abcdefghij");
}

TEST(slow_work_of_one_key_holds_up_only_its_own_queue)
{
    static const char *const paths[][2] = {
        {"/long_parse", "/quick_submit"}, {"/long_listing", "/slow"}, {"/long_compute", "/compute"}};
    int queued[COUNT_OF(paths)];
    for (int i = 0; i < (int)COUNT_OF(paths); i++) {
        post(paths[i][0], "");
        await_state(HTTP_HANDLING_ON_IO_THREAD, 2 * i + 1);
        queued[i] = post(paths[i][1], "");
        await_state(HTTP_HANDLING_ON_IO_THREAD, 2 * i + 2);
        assert_response(post_as_other(paths[i][1]), 200, "\"thread\":\"io-");
        assert_int_equal(server.handled, i + 1);
    }
    server.disk_ready = true;
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        assert_response(queued[i], 200, "\"thread\":\"io-");
}

TEST(a_keys_submissions_run_in_order_and_hold_up_no_other_key)
{
    int first = post("/submit", "");
    assert_eventually(server.entered == 1);
    int second = post("/quick_submit", "");
    await_state(HTTP_HANDLING_ON_IO_THREAD, 2);
    assert_response(post_as_other("/quick_submit"), 200, "\"call\":1,");
    server.disk_ready = true;
    assert_response(first, 200, "\"call\":2,");
    assert_response(second, 200, "\"call\":3,");
}

TEST(responses_that_are_not_read_count_against_their_key)
{
    int unread = post("/zeros/67108864", "");
    await_state(HTTP_RESPONDING, 1);
    assert_response(post("/zeros/100000", ""), 429, "responses that it has not read");
    assert_response(post("/poll/0", ""), 429, "responses that it has not read");
    assert_response(post("/json", ""), 200, "\"size\":0,");
    assert_int_equal(read_response(post_as_other("/zeros/100000")).size, 100000);
    hang_up(unread);
    assert_eventually(count_all_requests() == 0);
    assert_int_equal(read_response(post("/zeros/100000", "")).size, 100000);
}

/* Each body has 180 KB, and takes almost 13 MiB once it is parsed. */
TEST(parsed_bodies_of_long_polls_count_against_their_key)
{
    char *body = unit_new(200000, 1), *next = stpcpy(body, "{\"a\":[");
    for (int i = 0; i < 60000; i++)
        next = stpcpy(next, "{},");
    stpcpy(next, "0]}");
    for (int i = 1; i <= 4; i++) {
        post("/poll/1000", body);
        await_state(HTTP_WAITING_FOR_FUTURE, i);
    }
    assert_response(post("/poll/1000", body), 429, "polls with large bodies");
}

SUITE(accounts, SERVED(stalled_bodies_hold_up_no_body_of_another_key),
      SERVED(clients_that_hang_up_in_the_middle_of_a_body_give_its_room_back),
      SERVED_WITHIN(a_trickling_body_is_closed_once_another_waits_for_its_room_and_a_steady_one_is_not, 1000, NEVER, 1),
      SERVED_WITHIN(headers_and_bodies_that_never_end_are_closed_but_a_long_poll_is_not, 1000, 0.5, 0.5),
      SERVED_WITHIN(connections_without_a_key_make_way_for_new_ones, 64, NEVER, NEVER),
      SERVED_WITHIN(a_key_has_a_share_of_the_connections_and_its_polls_a_share_of_that, 64, NEVER, NEVER),
      SERVED(a_key_has_eight_transfers_at_a_time), SERVED(slow_work_of_one_key_holds_up_only_its_own_queue),
      SERVED(a_keys_submissions_run_in_order_and_hold_up_no_other_key),
      SERVED(responses_that_are_not_read_count_against_their_key),
      SERVED(parsed_bodies_of_long_polls_count_against_their_key))
