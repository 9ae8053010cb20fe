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
    tally text NOT NULL,
    address text NOT NULL,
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
INSERT INTO public.rho_fsm_ledger_calls OVERRIDING SYSTEM VALUE VALUES (1, '61d450b6-f4e9-4a18-80dc-90a5ebbed555', 'call_9524de6d634e5227_0', 0, 1798787756787, '{"session":"61d450b6-f4e9-4a18-80dc-90a5ebbed555","id":"call_9524de6d634e5227_0","tool":"refund","started":1798787756523,"arguments":{"order":"paid","cents":200,"how":"pay"},"labels":{"customer":"c7"},"ending":["took_effect",1798787756787,true,null]}');
INSERT INTO public.rho_fsm_ledger_calls OVERRIDING SYSTEM VALUE VALUES (2, '2fbb9e32-f51b-45ee-918f-ceb7dffa7599', 'call_beea21315c8c2400_0', 0, 1798787756883, '{"session":"2fbb9e32-f51b-45ee-918f-ceb7dffa7599","id":"call_beea21315c8c2400_0","tool":"refund","started":1798787756866,"arguments":{"order":"failed","cents":200,"how":"fail"},"labels":{"customer":"c7"},"ending":["no_effect",1798787756883,true,null]}');
INSERT INTO public.rho_fsm_ledger_calls OVERRIDING SYSTEM VALUE VALUES (3, '447c2cfa-7a95-4109-bc50-a39f18c1bb5c', 'call_c6e0e133751101e9_0', 1, 1798787756976, '{"session":"447c2cfa-7a95-4109-bc50-a39f18c1bb5c","id":"call_c6e0e133751101e9_0","tool":"refund","started":1798787756936,"arguments":{"order":"unknown","cents":200,"how":"crash"},"labels":{"customer":"c7"},"ending":["unknown",1798787756976,true,null]}');
INSERT INTO public.rho_fsm_ledger_inbox VALUES ('04468c83-9a37-451c-8c7f-82ff7f7da37b', 'call_12d72087f64aeee2_0', 4611686018427387904, '{"id":"call_12d72087f64aeee2_0","name":"refund","arguments":{"cents":501,"how":"pay","order":"waits"},"needs":"approval","rules":["refund only if cents <= 500, unless approved by lead"],"roles":["lead"],"since":1798787757059,"expires":null,"parent":null,"via":[],"session_id":"04468c83-9a37-451c-8c7f-82ff7f7da37b","labels":{"customer":"c7"},"may_be_running":false}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('6617f650392e5995', '6617f650392e5995:401f7e46b55e4f2afbfa2fe380faaf1d', '{"key":"[''paid'']","places":[[1,0]],"origin":[-1,0],"marks":[]}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('a5785948ee9de0a1', 'a5785948ee9de0a1:401f7e46b55e4f2afbfa2fe380faaf1d', '{"key":"[''paid'']","total":1,"last_step":0,"marks":[]}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('a5785948ee9de0a1', 'a5785948ee9de0a1:21e2671e02b7bf67f56f9ef2dc1e6d68', '{"key":"[''unknown'']","total":0,"last_step":0,"marks":[["[\"447c2cfa-7a95-4109-bc50-a39f18c1bb5c\",\"call_c6e0e133751101e9_0\"]","refund",0,true,0,1]]}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('6617f650392e5995', '6617f650392e5995:21e2671e02b7bf67f56f9ef2dc1e6d68', '{"key":"[''unknown'']","places":[[-1,0],[1,0]],"origin":[-1,0],"marks":[["[\"447c2cfa-7a95-4109-bc50-a39f18c1bb5c\",\"call_c6e0e133751101e9_0\"]","refund",1,true,0,1]]}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('107d768a4126192a', '107d768a4126192a:e3b0c44298fc1c149afbf4c8996fb924', '{"key":"","total":200,"last_step":1798787756787,"marks":[["[\"447c2cfa-7a95-4109-bc50-a39f18c1bb5c\",\"call_c6e0e133751101e9_0\"]","refund",0,true,1798787756976,200]]}');
INSERT INTO public.rho_fsm_ledger_steps VALUES ('107d768a4126192a:e3b0c44298fc1c149afbf4c8996fb924', 1798787756787, '0');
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
    ADD CONSTRAINT rho_fsm_ledger_registers_pkey PRIMARY KEY (tally, address);
ALTER TABLE ONLY public.rho_fsm_ledger_steps
    ADD CONSTRAINT rho_fsm_ledger_steps_pkey PRIMARY KEY (address, ended);
ALTER TABLE ONLY public.rho_fsm_ledger_tallies
    ADD CONSTRAINT rho_fsm_ledger_tallies_pkey PRIMARY KEY (tally);
CREATE INDEX rho_fsm_ledger_deadlines ON public.rho_fsm_ledger_inbox USING btree (expires);
CREATE INDEX rho_fsm_ledger_open_calls ON public.rho_fsm_ledger_calls USING btree (session_id) WHERE (is_open = 1);
