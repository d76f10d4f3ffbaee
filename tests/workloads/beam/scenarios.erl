%% Consumes CPU time in each scenario, and prints the VM's backtrace of each as a line of JSON.
-module(scenarios).
-export([main/1, init/1, handle_call/3, handle_cast/2, traced/1]).
-nifs([in_nif/0, in_dirty_nif/0]).

main([Library, Rounds]) ->
    ok = erlang:load_nif(Library, 0),
    erlang:system_flag(backtrace_depth, 64),
    persistent_term:put(rounds, list_to_integer(Rounds)),
    [run_in_process(fun() -> run_work(Work) end) || Work <- [code, bif, helper, nif, dirty_nif, match, gc, dirty_gc]],
    run_in_process(fun() -> lists:foreach(fun(_) -> run_work(code), ok end, [1]), ok end),
    run_in_process(fun() -> repeat(5000) end),
    run_in_process(fun() -> ping(250) end),
    run_in_process(fun() -> 'größe_大きさ'(1, 2, 3) end),
    run_in_process(fun() -> a_name_that_is_longer_than_the_sixty_four_bytes_of_a_binary_on_the_heap() end),
    run_in_process(fun() -> try run_work(code) after put(key, value) end end),
    run_in_process(fun() -> included() end),
    run_in_process(fun run_traced/0),
    {ok, Server} = gen_server:start(?MODULE, [], []),
    gen_server:call(Server, work, infinity),
    halt().

run_in_process(Fun) ->
    {_, Monitor} = spawn_monitor(fun() -> Fun(), ok end),
    receive {'DOWN', Monitor, _, _, Reason} -> normal = Reason end.

run_work(Work) ->
    {_, [_ | Callers]} = process_info(self(), current_stacktrace),
    Trace = [[M, F, A, unicode:characters_to_binary(File), Line]
             || {M, F, A, [{file, File}, {line, Line}]} <- Callers],
    file:write(standard_io, [json:encode(Trace, fun encode_ascii/2), $\n]),
    work(Work, persistent_term:get(rounds)),
    ok.

encode_ascii(Text, _) when is_binary(Text) -> json:encode_binary_escape_all(Text);
encode_ascii(Atom, _) when is_atom(Atom) -> json:encode_binary_escape_all(atom_to_binary(Atom));
encode_ascii(Other, Encode) -> json:encode_value(Other, Encode).

work(code, N) -> spin(N * 400000);
work(bif, N) -> hash(N * 3, lists:seq(1, 20000));
work(helper, N) -> compare(N * 10, lists:seq(1, 20000), lists:seq(1, 20000));
work(nif, N) -> [in_nif() || _ <- lists:seq(1, N)];
work(dirty_nif, N) -> [in_dirty_nif() || _ <- lists:seq(1, N)];
work(gc, N) -> collect(N * 10, lists:seq(1, 10000));
work(dirty_gc, N) -> collect(N div 2, lists:seq(1, 200000));
work(match, N) ->
    Table = ets:new(table, []),
    ets:insert(Table, [{I, lists:seq(1, 500)} || I <- lists:seq(1, 100)]),
    select(N * 10, Table).

spin(0) -> ok;
spin(N) -> spin(N - 1).

hash(0, _) -> ok;
hash(N, List) -> put(hash, erlang:phash2(List)), hash(N - 1, List).

compare(N, A, B) when N > 0, A =:= B -> compare(N - 1, A, B);
compare(_, _, _) -> ok.

collect(0, List) -> List;
collect(N, List) -> garbage_collect(), collect(N - 1, List).

select(0, _) -> ok;
select(N, Table) ->
    ets:select_count(Table, [{{'_', '$1'}, [{'<', {length, '$1'}, 0}], [true]}]),
    select(N - 1, Table).

in_nif() -> erlang:nif_error(missing).
in_dirty_nif() -> erlang:nif_error(missing).

repeat(0) -> run_work(code), 0;
repeat(N) -> 1 + repeat(N - 1).

ping(0) -> run_work(code), 0;
ping(N) -> 1 + pong(N).
pong(N) -> 1 + ping(N - 1).

'größe_大きさ'(A, B, C) -> run_work(code), A + B + C.

a_name_that_is_longer_than_the_sixty_four_bytes_of_a_binary_on_the_heap() -> run_work(code), done.

run_traced() ->
    Tracer = spawn(fun() -> receive never -> ok end end),
    erlang:trace(self(), true, [call, {tracer, Tracer}]),
    1 = erlang:trace_pattern({?MODULE, traced, 1}, [{'_', [], [{return_trace}]}], [local]),
    ?MODULE:traced(code),
    done.

traced(Work) -> run_work(Work), done.

init([]) -> {ok, []}.
handle_call(work, _, State) -> run_work(code), {reply, ok, State}.
handle_cast(_, State) -> {noreply, State}.

-file("übrig_残り.hrl", 70000).
included() -> run_work(code), done.
