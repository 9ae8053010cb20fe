CREATE TABLE public.rho_fsm_ledger (
    version integer NOT NULL
);
CREATE TABLE public.rho_fsm_ledger_calls (
    "position" bigint NOT NULL,
    session_id text NOT NULL,
    call_id text NOT NULL,
    is_open integer NOT NULL,
    ended bigint,
    call text NOT NULL
);
ALTER TABLE public.rho_fsm_ledger_calls ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.rho_fsm_ledger_calls_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.rho_fsm_ledger_inbox (
    session_id text NOT NULL,
    call_id text NOT NULL,
    expires bigint NOT NULL,
    call text NOT NULL
);
CREATE TABLE public.rho_fsm_ledger_registers (
    address text NOT NULL,
    tally text NOT NULL,
    register text NOT NULL
);
CREATE TABLE public.rho_fsm_ledger_steps (
    address text NOT NULL,
    ended bigint NOT NULL,
    total_before text NOT NULL
);
CREATE TABLE public.rho_fsm_ledger_tallies (
    tally text NOT NULL,
    shape text NOT NULL,
    counted_to bigint
);
INSERT INTO public.rho_fsm_ledger VALUES (1);
INSERT INTO public.rho_fsm_ledger_calls OVERRIDING SYSTEM VALUE VALUES (1, '00b863b6-f603-4de7-96ab-9118005909ab', 'call_7fb953bfcf50b8e7_0', 0, 1798787557047, '{"session":"00b863b6-f603-4de7-96ab-9118005909ab","id":"call_7fb953bfcf50b8e7_0","tool":"refund","started":1798787556796,"arguments":{"order":"paid","cents":200,"how":"pay"},"labels":{"customer":"c7"},"ending":["took_effect",1798787557047,true,null]}');
INSERT INTO public.rho_fsm_ledger_calls OVERRIDING SYSTEM VALUE VALUES (2, '46f75681-69d0-4042-9a7e-e69d4f893f8b', 'call_4d64bc03c704d88b_0', 0, 1798787557134, '{"session":"46f75681-69d0-4042-9a7e-e69d4f893f8b","id":"call_4d64bc03c704d88b_0","tool":"refund","started":1798787557106,"arguments":{"order":"failed","cents":200,"how":"fail"},"labels":{"customer":"c7"},"ending":["no_effect",1798787557134,true,null]}');
INSERT INTO public.rho_fsm_ledger_calls OVERRIDING SYSTEM VALUE VALUES (3, '60aa7ddf-5413-4494-92ad-f05667be3c0b', 'call_f40ddf35135d6677_0', 1, 1798787557213, '{"session":"60aa7ddf-5413-4494-92ad-f05667be3c0b","id":"call_f40ddf35135d6677_0","tool":"refund","started":1798787557180,"arguments":{"order":"unknown","cents":200,"how":"crash"},"labels":{"customer":"c7"},"ending":["unknown",1798787557213,true,null]}');
INSERT INTO public.rho_fsm_ledger_inbox VALUES ('88dfd2c9-2c74-4ce7-9f1b-79f0593e2b2e', 'call_e057e0e97f000b1b_0', 4611686018427387904, '{"id":"call_e057e0e97f000b1b_0","name":"refund","arguments":{"cents":501,"how":"pay","order":"waits"},"needs":"approval","rules":["refund only if cents <= 500, unless approved by lead"],"roles":["lead"],"since":1798787557351,"expires":null,"parent":null,"via":[],"session_id":"88dfd2c9-2c74-4ce7-9f1b-79f0593e2b2e","labels":{"customer":"c7"},"may_be_running":false}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('a5785948ee9de0a1:401f7e46b55e4f2afbfa2fe380faaf1d', 'a5785948ee9de0a1', '{"key":"[''paid'']","total":1,"last_step":0,"marks":[]}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('6617f650392e5995:401f7e46b55e4f2afbfa2fe380faaf1d', '6617f650392e5995', '{"key":"[''paid'']","places":[[1,0]],"origin":[-1,0],"marks":[]}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('a5785948ee9de0a1:21e2671e02b7bf67f56f9ef2dc1e6d68', 'a5785948ee9de0a1', '{"key":"[''unknown'']","total":0,"last_step":0,"marks":[["[\"60aa7ddf-5413-4494-92ad-f05667be3c0b\",\"call_f40ddf35135d6677_0\"]","refund",0,true,0,1]]}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('6617f650392e5995:21e2671e02b7bf67f56f9ef2dc1e6d68', '6617f650392e5995', '{"key":"[''unknown'']","places":[[-1,0],[1,0]],"origin":[-1,0],"marks":[["[\"60aa7ddf-5413-4494-92ad-f05667be3c0b\",\"call_f40ddf35135d6677_0\"]","refund",1,true,0,1]]}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('107d768a4126192a:e3b0c44298fc1c149afbf4c8996fb924', '107d768a4126192a', '{"key":"","total":200,"last_step":1798787557047,"marks":[["[\"60aa7ddf-5413-4494-92ad-f05667be3c0b\",\"call_f40ddf35135d6677_0\"]","refund",0,true,1798787557213,200]]}');
INSERT INTO public.rho_fsm_ledger_steps VALUES ('107d768a4126192a:e3b0c44298fc1c149afbf4c8996fb924', 1798787557047, '0');
INSERT INTO public.rho_fsm_ledger_tallies VALUES ('a5785948ee9de0a1', '{"form":"at_most","tools":["refund"],"same":[["order"]],"labels":[],"windowed":false,"table":[],"may_end_in":[],"undoing":[],"reading":[],"of":null,"amount_by":null,"remeasures":false}', NULL);
INSERT INTO public.rho_fsm_ledger_tallies VALUES ('107d768a4126192a', '{"form":"at_most","tools":["refund"],"same":[],"labels":[],"windowed":true,"table":[],"may_end_in":[],"undoing":[],"reading":[],"of":"cents","amount_by":null,"remeasures":false}', NULL);
INSERT INTO public.rho_fsm_ledger_tallies VALUES ('6617f650392e5995', '{"form":"never","tools":["look_up","refund"],"same":[["order"],["order"]],"labels":[],"windowed":false,"table":[[0,1],[null,1]],"may_end_in":[0,1],"undoing":[],"reading":[],"of":null,"amount_by":null,"remeasures":false}', NULL);
SELECT pg_catalog.setval('public.rho_fsm_ledger_calls_position_seq', 3, true);
ALTER TABLE ONLY public.rho_fsm_ledger_calls
    ADD CONSTRAINT rho_fsm_ledger_calls_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY public.rho_fsm_ledger_calls
    ADD CONSTRAINT rho_fsm_ledger_calls_session_id_call_id_key UNIQUE (session_id, call_id);
ALTER TABLE ONLY public.rho_fsm_ledger_inbox
    ADD CONSTRAINT rho_fsm_ledger_inbox_pkey PRIMARY KEY (session_id, call_id);
ALTER TABLE ONLY public.rho_fsm_ledger_registers
    ADD CONSTRAINT rho_fsm_ledger_registers_pkey PRIMARY KEY (address);
ALTER TABLE ONLY public.rho_fsm_ledger_steps
    ADD CONSTRAINT rho_fsm_ledger_steps_pkey PRIMARY KEY (address, ended);
ALTER TABLE ONLY public.rho_fsm_ledger_tallies
    ADD CONSTRAINT rho_fsm_ledger_tallies_pkey PRIMARY KEY (tally);
CREATE INDEX rho_fsm_ledger_by_tally ON public.rho_fsm_ledger_registers USING btree (tally);
CREATE INDEX rho_fsm_ledger_deadlines ON public.rho_fsm_ledger_inbox USING btree (expires);
CREATE INDEX rho_fsm_ledger_open_calls ON public.rho_fsm_ledger_calls USING btree (session_id) WHERE (is_open = 1);
